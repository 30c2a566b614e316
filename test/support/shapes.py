"""Generated pictures of shapes with their labels in each format, and networks small enough to learn them on a CPU."""

import json

import cv2
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from support.darknet_files import conv

NAMES = ["disc", "block"]
SIZE = (160, 120)
_COLOURS = [(40, 40, 230), (230, 210, 40)]
_FIRST_CATEGORY_ID = 7
_HEAD = "[convolutional]\nfilters=255\nsize=1\nstride=1\nactivation=linear\n[yolo]\nmask={}\n{}\n"
_YOLO = "anchors=14,14, 20,28, 28,20, 24,32, 32,24, 36,44\nclasses=80\nnum=6\njitter=.2\nignore_thresh=.6\nrandom=1"


# A cfg as it is published: for 80 classes, with two heads.
CFG = "".join(
    [
        "[net]\nbatch=64\nwidth=96\nheight=96\nchannels=3\nsaturation=1.2\nexposure=1.2\nhue=.02\n",
        *(
            conv(8, "leaky", stride=2),
            conv(16, "leaky", stride=2),
            "[maxpool]\nsize=2\nstride=2\n",
            conv(32, "leaky"),
            conv(32, "leaky", stride=2),
            conv(32, "leaky"),
        ),
        _HEAD.format("3,4,5", _YOLO),
        "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers=-1,3\n",
        conv(32, "leaky"),
        _HEAD.format("0,1,2", _YOLO),
    ]
)


def picture(seed):
    """Return the pixels, a map of instances, and rows of x1, y1, x2, y2 and class. Every seventh is empty."""
    random = np.random.default_rng(seed)
    bgr = random.integers(70, 110, (*SIZE[::-1], 3), np.uint8)
    ids = np.zeros(SIZE[::-1], np.uint8)
    rows = []
    if seed % 7 == 6:
        return bgr, ids, rows
    # One shape in each half.
    for half in range(2):
        class_id = int(random.integers(2))
        width, height = random.integers(32, 60, 2).tolist()
        left = int(80 * half + random.integers(1, 79 - width))
        top = int(random.integers(1, 119 - height))
        if NAMES[class_id] == "block":
            ids[top : top + height, left : left + width] = half + 1
        else:
            cv2.ellipse(ids, ((left + width / 2, top + height / 2), (width - 2, height - 2), 0), half + 1, -1)
        bgr[ids == half + 1] = _COLOURS[class_id]
        x, y, width, height = cv2.boundingRect((ids == half + 1).astype(np.uint8))
        rows.append([x, y, x + width, y + height, class_id])
    return bgr, ids, rows


def voc_text(rows, names=NAMES):
    objects = "".join(
        f"<object><name>{names[class_id]}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for x1, y1, x2, y2, class_id in rows
    )
    return f"<annotation>\n<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>\n{objects}</annotation>\n"


def _yolo_text(rows):
    lines = []
    for x1, y1, x2, y2, class_id in rows:
        x, y, width, height = np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], SIZE * 2)
        lines.append(f"{class_id} {x} {y} {width} {height}\n")
    return "".join(lines)


def _coco_text(rows_by_seed):
    categories = [{"id": _FIRST_CATEGORY_ID + class_id, "name": name} for class_id, name in enumerate(NAMES)]
    images = []
    annotations = []
    for seed, rows in rows_by_seed.items():
        images.append({"id": seed, "file_name": f"picture{seed}.ppm", "width": SIZE[0], "height": SIZE[1]})
        for x1, y1, x2, y2, class_id in rows:
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": seed, "category_id": _FIRST_CATEGORY_ID + class_id, "bbox": box})
    return json.dumps({"categories": categories, "images": images, "annotations": annotations})


def _write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write(root, form="voc", seeds=range(10)):
    """Write a data set, and return the path to train on.

    `form` is `voc`, `coco`, `yolo`, `darknet`, or `npy` or `png` for instance maps.
    """
    images = root / {"coco": "images", "yolo": "images/train", "darknet": "data/obj"}.get(form, "JPEGImages")
    images.mkdir(parents=True)
    rows_by_seed = {}
    for seed in seeds:
        bgr, ids, rows = picture(seed)
        rows_by_seed[seed] = rows
        stem = f"picture{seed}"
        # A format whose bytes no library's version changes.
        (images / f"{stem}.ppm").write_bytes(b"P6 %d %d 255\n" % SIZE + bgr[..., ::-1].tobytes())
        if form == "voc":
            _write_text(root / f"Annotations/{stem}.xml", voc_text(rows))
        elif form == "yolo":
            _write_text(root / f"labels/train/{stem}.txt", _yolo_text(rows))
        elif form == "darknet":
            _write_text(images / f"{stem}.txt", _yolo_text(rows))
        elif form in ("npy", "png"):
            write_maps(root, stem, ids, np.array([0, *(row[4] + 1 for row in rows)])[ids], form)
    if form == "coco":
        _write_text(root / "instances.json", _coco_text(rows_by_seed))
    elif form == "yolo":
        _write_text(root / "data.yaml", f"names: {NAMES}\n")
    elif form == "darknet":
        _write_text(root / "data/obj.names", "\n".join(NAMES) + "\n")
        _write_text(root / "data/train.txt", "".join(f"data/obj/picture{seed}.ppm\n" for seed in seeds))
        options = "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n"
        _write_text(root / "data/obj.data", options)
    else:
        _write_text(root / "class_names.txt", "\n".join(["_background_", *NAMES]) + "\n")
    return {"yolo": images, "darknet": root / "data/obj.data"}.get(form, root)


def write_maps(root, stem, ids, classes, form):
    for folder, values in (("SegmentationObject", ids), ("SegmentationClass", classes)):
        (root / folder).mkdir(parents=True, exist_ok=True)
        if form == "npy":
            np.save(root / folder / f"{stem}.npy", values.astype(np.int32))
        else:
            image = Image.fromarray(values.astype(np.uint8))
            image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
            image.save(root / folder / f"{stem}.png")


def resnet(path, widths=(4, 12, 16, 16), bottleneck=False):
    """Write a seeded ResNet with one block in each stage, and return its path."""
    random = np.random.default_rng(0)
    arrays = {}

    def add(name, norm, filters, depth, size):
        arrays[f"{name}.weight"] = random.normal(0, 0.1, (filters, depth, size, size))
        for part, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            arrays[f"{norm}.{part}"] = value + random.uniform(-0.1, 0.1, filters)

    add("conv1", "bn1", widths[0], 3, 3)
    for stage, (depth, width) in enumerate(zip(widths[:1] + widths, widths, strict=False), 1):
        shapes = [(4, depth, 1), (4, 2, 3), (width, 4, 1)] if bottleneck else [(width, depth, 3), (width, width, 3)]
        for part, shape in enumerate(shapes, 1):
            add(f"layer{stage}.0.conv{part}", f"layer{stage}.0.bn{part}", *shape)
        if stage > 1:
            add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", width, depth, 1)
    save_file({name: array.astype(np.float32) for name, array in arrays.items()}, path)
    return path
