"""Seeded .weights for any cfg, and OpenCV's detections with them. Nothing here uses the package."""

import re
import struct

import cv2
import numpy as np

from support.oracle import clipped
from support.seeding import kernel, rescale

NEW_HEADER = struct.pack("<3iq", 0, 2, 0, 99)
OLD_HEADER = struct.pack("<4i", 0, 1, 0, 99)
HEAD = "[convolutional]\nfilters=14\nsize=1\nactivation=linear\n[yolo]\nanchors=4,6, 9,7, 20,12\nclasses=2\nnum=3\n"
CFG = f"""[net]
width=32
height=16
channels=3
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
[convolutional]
filters=8
groups=8
size=3
pad=1
activation=linear
[dropout]
probability=.2
[shortcut]
from=-3
activation=linear
[maxpool]
size=2
stride=2
[maxpool]
size=2
stride=1
{HEAD}mask=1,2
scale_x_y=1.2
[route]
layers=-3
[upsample]
stride=2
[route]
layers=-1,0
{HEAD}mask=0,1
"""


def conv(filters, activation, size=3, stride=1):
    shape = f"filters={filters}\nsize={size}\nstride={stride}\npad=1"
    return f"[convolutional]\nbatch_normalize=1\n{shape}\nactivation={activation}\n"


def cfg(*layers, net="channels=3", head="[yolo]\nmask=0,1\nanchors=14,20, 30,22", last="linear"):
    ending = f"[convolutional]\nfilters=14\nsize=1\nstride=1\nactivation={last}\n{head}\nclasses=2\nnum=2\n"
    return f"[net]\nwidth=96\nheight=64\n{net}\n{conv(16, 'leaky', stride=2)}{''.join(layers)}{ending}"


REGION = "[region]\nanchors=1.5,2, 4,3\nsoftmax=1\ncoords=4\nbias_match=1\nthresh=.6"
SMALL = {
    "reorg": cfg(
        conv(8, "leaky"),
        "[reorg]\nstride=2\n",
        "[route]\nlayers=0\n[maxpool]\nsize=2\nstride=2\n[route]\nlayers=-1,-3\n",
        head=REGION,
    ),
    "swish": cfg(conv(16, "swish"), conv(16, "tanh"), conv(16, "relu")),
    "mish": cfg(conv(16, "mish"), "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"),
    "new_coords": cfg(last="logistic", head="[yolo]\nmask=0,1\nanchors=14,20, 30,22\nnew_coords=1\nscale_x_y=2"),
    "letter_box": cfg(net="channels=3\nletter_box=1").replace("height=64", "height=96"),
    "grey": cfg(net="channels=1"),
    "uneven-shortcuts": cfg(
        conv(8, "leaky"),
        "[shortcut]\nfrom=0\nactivation=leaky\n",
        conv(24, "leaky"),
        "[shortcut]\nfrom=0\nactivation=linear\n",
    ),
    "attention": cfg(
        "[avgpool]\n", conv(16, "logistic", 1), "[scale_channels]\nfrom=-3\n", conv(16, "logistic"), "[sam]\nfrom=-2\n"
    ),
}


def write(folder, cfg=CFG, header=NEW_HEADER, change=0):
    random = np.random.default_rng(0)
    norm = np.concatenate([random.normal(0, 0.5, 24), random.uniform(0.5, 2, 8)])
    rest = random.normal(0, 0.25, 8 * 27 + 8 + 8 * 9 + 14 + 14 * 8 + 14 + 14 * 16 + change)
    (folder / "m.weights").write_bytes(header + np.concatenate([norm, rest]).astype("<f4").tobytes())
    (folder / "m.cfg").write_bytes(cfg.encode())
    return str(folder / "m.weights")


def sections(text):
    parts = re.split(r"^\[(\w+)\]", re.sub(r"#.*|[ \r]", "", text), flags=re.MULTILINE)[1:]
    return [(kind, dict(re.findall(r"(\w+)=(.*)", body))) for kind, body in zip(parts[::2], parts[1::2], strict=True)]


def _seeded_layers(text):
    """By each convolution's index: bias, the three statistics if it has them, and kernel."""
    random = np.random.default_rng(0)
    (_, net), *layers = sections(text)
    depths = []
    blobs = {}
    for index, (kind, options) in enumerate(layers):
        depth = depths[-1] if depths else int(net["channels"])
        if kind == "convolutional":
            filters = int(options["filters"])
            size = int(options["size"])
            # A residual branch is kept weak, or the sum would grow with every block.
            gain = 0.2 if layers[index + 1][0] == "shortcut" else 1 + (options["activation"] != "linear")
            statistics = [random.uniform(*span, filters) for span in ((0.8, 1.2), (-0.1, 0.1), (0.8, 1.2))]
            weights = kernel(random, filters, depth // int(options.get("groups", 1)), size, size, gain=gain)
            blobs[index] = [
                random.normal(0, 0.05, filters),
                *statistics * int(options.get("batch_normalize", 0)),
                weights,
            ]
            depth = filters
        elif kind == "route":
            depth = sum(depths[int(each)] for each in options["layers"].split(",")) // int(options.get("groups", 1))
        elif kind == "reorg":
            depth *= int(options["stride"]) ** 2
        depths.append(depth)
    return blobs


def _save(path, blobs, header):
    with path.open("wb") as file:
        file.write(header)
        for layer in blobs.values():
            file.writelines(np.asarray(blob, "<f4").tobytes() for blob in layer)


def _network(text, weights, bgr):
    """OpenCV's network with the photo at its input, and where the photo lies in that, from 0 to 1."""
    (_, options), *_ = sections(text)
    size = np.array([int(options["width"]), int(options["height"])])
    place = np.array([[0.0, 0], [1, 1]])
    fitted = size
    if options.get("letter_box") == "1":
        fitted = np.round(np.array(bgr.shape[1::-1]) * size.min() / max(bgr.shape[:2])).astype(int)
        place = np.array([(size - fitted) // 2, fitted]) / size
    canvas = np.full((*size[::-1], 3), 127, np.uint8)
    left, top = (size - fitted) // 2
    canvas[top : top + fitted[1], left : left + fitted[0]] = cv2.resize(bgr, fitted)
    pixels = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY if options["channels"] == "1" else cv2.COLOR_BGR2RGB)
    # OpenCV zeroes the scores under `thresh`.
    text = re.sub(r"\[(yolo|region)\]", r"[\1]\nthresh=0.001", re.sub(r"(?m)^thresh *=.*", "", text))
    net = cv2.dnn.readNetFromDarknet(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    net.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    return net, place


def write_seeded(folder, text, bgr, header=NEW_HEADER):
    """Write m.cfg and m.weights, with heads that find some objects in the photo."""
    path = folder / "m.weights"
    blobs = _seeded_layers(text)
    layers = sections(text)[1:]
    path.with_suffix(".cfg").write_text(text)
    _save(path, blobs, header)
    heads = {index - 1: options for index, (kind, options) in enumerate(layers) if kind in ("yolo", "region")}
    net, _ = _network(re.sub(r"logistic(?=\s+\[yolo\])", "linear", re.sub("#.*", "", text)), path, bgr)
    for (index, options), output in zip(heads.items(), net.forward([f"conv_{index}" for index in heads]), strict=True):
        classes = int(options["classes"])
        means = [0, 0, 0, 0, -1 if output.size < 80_000 else -3, *[-1 if classes < 9 else -3] * classes]
        rescale(blobs[index][-1], blobs[index][0], output, means, [1, 1, 0.3, 0.3, *[1.2] * (1 + classes)])
    _save(path, blobs, header)
    return path


def opencv_candidates(weights, bgr, least=0.2):
    net, (origin, extent) = _network(weights.with_suffix(".cfg").read_text(), weights, bgr)
    table = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
    rows, ids = np.nonzero(table[:, 5:] > least)
    centres = (table[rows, :2] - origin) / extent
    sizes = table[rows, 2:4] / extent
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (bgr.shape[1::-1] * 2)
    return clipped(np.column_stack([boxes, table[rows, 5 + ids], ids]), bgr)
