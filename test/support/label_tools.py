"""Labels laid out as CVAT, Roboflow, Label Studio, labelme and Ultralytics export them, for frames of 400x200.

Each writer in `EXPORTS` labels `OBJECTS` below a folder, and returns the path to give as --labels.
"""

import json
import warnings

import numpy as np
from pycocotools import mask as coco_masks

from jsk_dl_perception.datasets.labels.annotations import check_annotations
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from support.labels import folder_of, write

WIDTH, HEIGHT = 400, 200
NAMES = ["cup", "赤い 箱"]
#: By the image's stem. The last image has no objects.
OBJECTS = {
    "a": [("赤い 箱", [40, 20, 120, 60]), ("cup", [200, 100, 240, 180])],
    "b": [("cup", [300, 10, 380, 50])],
    "c": [],
}
#: What Label Studio's own `mask2rle` gives for x 11 to 13 of row 20, and x 11 of row 21.
BRUSH = list(bytes.fromhex("0004e200391bff7d2b00b7ffc18cc023ffffffe01ffffc03ffff807ffff00ebd1e00"))


def write_images(folder, stems=OBJECTS):
    """Write images that differ from each other, and return their folder."""
    greys = {f"{stem}.png": np.full((HEIGHT, WIDTH, 3), index, np.uint8) for index, stem in enumerate(stems)}
    return folder_of(folder, greys)


def read(path, names=None):
    return read_labels(LabelSource(path), names)


def objects_of(labels):
    """Return each frame's objects as in `OBJECTS`, in pixels."""
    frames = []
    for frame in labels.frames:
        rows = check_annotations(frame, labels, (WIDTH, HEIGHT), labels.problems)
        frames.append([(labels.names[row["class_id"]], row["box"].round(2).tolist()) for row in rows])
    return frames


def table_of(labels):
    """Return the first frame's objects, checked and in pixels."""
    return check_annotations(labels.frames[0], labels, (WIDTH, HEIGHT), labels.problems)


def pixels_of(segmentation, size=(WIDTH, HEIGHT)):
    """Return a mask as pycocotools draws it."""
    if isinstance(segmentation, list):
        segmentation = coco_masks.merge(coco_masks.frPyObjects(segmentation, *size[::-1]))
    with warnings.catch_warnings():
        # Of how pycocotools calls NumPy 2.
        warnings.simplefilter("ignore", DeprecationWarning)
        return coco_masks.decode(segmentation).astype(bool)


def write_json(path, content):
    return write(path, json.dumps(content, indent=1, ensure_ascii=False))


def _centre_and_size(box):
    left, top, right, bottom = box
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def _before_quarter_turn(box):
    """Return the box that a rotation by 90 degrees about its centre makes into this one."""
    x, y, width, height = _centre_and_size(box)
    return x - height / 2, y - width / 2, x + height / 2, y + width / 2


def _diamond(box):
    x, y, _, _ = _centre_and_size(box)
    left, top, right, bottom = box
    return [[x, top], [right, y], [x, bottom], [left, y]]


def _fractions(points):
    return (np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel().tolist()


def _box_row(box):
    return _fractions(_centre_and_size(box))


def _yolo_files(folder, values_of=_box_row, numbers=NAMES):
    for stem, objects in OBJECTS.items():
        rows = [[numbers.index(name), *values_of(box)] for name, box in objects]
        write(folder / f"{stem}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


def _coco(path, categories, entry_of, file_name="{}.png"):
    ids = {category["name"]: category["id"] for category in categories}
    images = []
    entries = []
    for image_id, (stem, objects) in enumerate(OBJECTS.items()):
        images.append({"id": image_id, "file_name": file_name.format(stem), "width": WIDTH, "height": HEIGHT})
        entries += [{"image_id": image_id, "category_id": ids[name], **entry_of(box)} for name, box in objects]
    return write_json(path, {"categories": categories, "images": images, "annotations": entries})


def coco_file(root, entries, **category):
    """Write one image's annotations of cups, which have a box unless they give their own."""
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [100, 80, 120, 40], **each} for each in entries]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}
    return write_json(root / "labels.json", content | {"categories": [{"id": 1, "name": "cup", **category}]})


def _bbox(box):
    left, top, right, bottom = box
    return {"bbox": [left, top, right - left, bottom - top], "segmentation": [], "iscrowd": 0}


def _voc(folder, edges_of, more="", head=""):
    for stem, objects in OBJECTS.items():
        text = f"<annotation>{head}\n<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
        for name, box in objects:
            edges = zip(("xmin", "ymin", "xmax", "ymax"), edges_of(box), strict=True)
            bndbox = "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in edges)
            text += f"<object><name>{name}</name><difficult/><bndbox>{bndbox}</bndbox>{more}</object>\n"
        write(folder / f"{stem}.xml", text + "</annotation>\n")


def cvat_xml(path, body, meta=""):
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in NAMES)
    labels += "<label><name>night</name><type>tag</type></label>"
    head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
    return write(path, f"{head}<meta><task>{meta}<labels>{labels}</labels></task></meta>\n{body}</annotations>\n")


def cvat_image(root, shapes):
    return cvat_xml(root / "annotations.xml", f'<image name="a.png">{shapes}</image>')


def _cvat_box(box, attributes):
    left, top, right, bottom = _before_quarter_turn(box)
    return f'<box {attributes} xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}" rotation="270.00"></box>\n'


def cvat_images(root):
    body = ""
    for index, (stem, objects) in enumerate(OBJECTS.items()):
        body += f'<image id="{index}" name="{stem}.png" width="{WIDTH}" height="{HEIGHT}">\n<tag label="night"/>\n'
        body += "".join(_cvat_box(box, f'label="{name}"') for name, box in objects) + "</image>\n"
    cvat_xml(root / "annotations.xml", body)
    return root


def cvat_video(root):
    body = ""
    for index, objects in enumerate(OBJECTS.values()):
        for name, box in objects:
            seen = _cvat_box(box, f'frame="{index}" outside="0"')
            gone = _cvat_box(box, f'frame="{index + 1}" outside="1"')
            body += f'<track id="0" label="{name}">\n{seen}{gone}</track>\n'
    return cvat_xml(root / "annotations.xml", body, "<start_frame>0</start_frame><stop_frame>2</stop_frame>")


def cvat_coco(root):
    categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(NAMES, 1)]
    attributes = {"attributes": {"occluded": False, "rotation": 90.0}}
    _coco(
        root / "annotations/instances_default.json",
        categories,
        lambda box: _bbox(_before_quarter_turn(box)) | attributes,
    )
    return root


def cvat_voc(root):
    attributes = {"track_id": 7, "rotation": 90.0}
    more = "".join(
        f"<attribute><name>{key}</name><value>{value}</value></attribute>" for key, value in attributes.items()
    )
    _voc(root / "Annotations", _before_quarter_turn, f"<attributes>{more}</attributes>")
    write(root / "ImageSets/Main/default.txt", "\n".join(OBJECTS))
    lines = [f"{name}:0,0,{index}::" for index, name in enumerate(["background", *NAMES])]
    write(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))
    return root


def cvat_upright_voc(root):
    source = "".join(f"<{tag}>Unknown</{tag}>" for tag in ("database", "annotation", "image"))
    _voc(root / "Annotations", list, head=f"<source>{source}</source>")
    return root


def label_img_voc(root):
    head = "<source><database>Unknown</database></source>"
    _voc(root, lambda box: [box[0] + 1, box[1] + 1, box[2], box[3]], head=head)
    return root


def cvat_yolo(root):
    _yolo_files(root / "obj_train_data")
    write(root / "obj.names", "\n".join(NAMES))
    write(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")
    write(root / "train.txt", "".join(f"data/obj_train_data/{stem}.png\n" for stem in OBJECTS))
    return root


def _cvat_ultralytics(root, values_of, more=""):
    _yolo_files(root / "labels/Train", values_of)
    write(root / "Train.txt", "".join(f"data/images/Train/{stem}.png\n" for stem in OBJECTS))
    return write(root / "data.yaml", f"Train: Train.txt\n{more}names:\n  0: {NAMES[0]}\n  1: {NAMES[1]}\npath: .\n")


def cvat_tracks(root):
    return _cvat_ultralytics(root, lambda box: [*_box_row(box), 12])


def cvat_oriented(root):
    return _cvat_ultralytics(root, lambda box: _fractions(_diamond(box)))


def cvat_pose(root):
    return _cvat_ultralytics(root, lambda box: _box_row(box) + _fractions(_diamond(box)), "kpt_shape: [4, 2]\n")


def cvat_mot(root):
    text = ""
    for frame, objects in enumerate(OBJECTS.values(), 1):
        for name, (left, top, right, bottom) in objects:
            text += f"{frame},1,{left + 1},{top + 1},{right - left},{bottom - top},1,{NAMES.index(name) + 1},1.0\n"
    write(root / "gt/gt.txt", text)
    write(root / "gt/labels.txt", "\n".join(NAMES))
    return root


def roboflow_coco(root):
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": number, "name": name, "supercategory": "things"} for number, name in enumerate(NAMES, 1)]
    _coco(root / "_annotations.coco.json", categories, _bbox)
    return root


def roboflow_darknet(root):
    _yolo_files(root / "train")
    write(root / "train/_darknet.labels", "\n".join(NAMES))
    write(root / "README.roboflow.txt", "things - v1\n\n3 images\n")
    return root


def roboflow_yolo(root):
    _yolo_files(root / "train/labels", lambda box: _fractions([*_diamond(box), _diamond(box)[0]]))
    write(root / "data.yaml", f"train: ../train/images\ntest: ../test/images\n\nnc: 2\nnames: {NAMES}\n")
    return root / "train"


def roboflow_csv(root):
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\n\n"
    for stem, objects in OBJECTS.items():
        rows = [",".join(map(str, [name, *box])) for name, box in objects] or [",,,,"]
        text += "".join(f"{stem}.png,{WIDTH},{HEIGHT},{row}\n" for row in rows)
    write(root / "_annotations.csv", text)
    return root


def roboflow_createml(root):
    def entry(name, box):
        coordinates = dict(zip(("x", "y", "width", "height"), _centre_and_size(box), strict=True))
        return {"label": name, "coordinates": coordinates}

    images = [{"image": f"{stem}.png", "annotations": [entry(*each) for each in OBJECTS[stem]]} for stem in OBJECTS]
    write_json(root / "_annotations.createml.json", images)
    return root


def label_studio_yolo(root):
    _yolo_files(root / "labels", numbers=[NAMES[0], "", NAMES[1]])
    write(root / "classes.txt", "\n".join(NAMES[::-1]))
    write_json(root / "notes.json", {"categories": [{"id": 2, "name": NAMES[1]}, {"id": 0, "name": NAMES[0]}]})
    return root


def label_studio_voc(root):
    _voc(root / "Annotations", list, head="<owner><flickrid>NULL</flickrid><name>Label Studio</name></owner>")
    return root


def label_studio_coco(root):
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    return _coco(root / "result.json", categories, _bbox, file_name="..\\..\\media\\upload\\1\\5f3a9c1e-{}.png")


def label_studio_region(name, box):
    """Return a rectangle that was drawn from the box's upper right corner, and turned by 90 degrees about that."""
    left, top, right, bottom = box
    x, y, width, height = (100 * each for each in _fractions([right, top, bottom - top, right - left]))
    return {"x": x, "y": y, "width": width, "height": height, "rotation": 90, "rectanglelabels": [name]}


def label_studio_task(stem, regions, **more):
    results = [{"original_width": WIDTH, "original_height": HEIGHT, "value": region} for region in regions]
    annotations = [{"result": results, "was_cancelled": False, **more}]
    return {"id": 1, "annotations": annotations, "data": {"image": f"/data/upload/1/5f3a9c1e-{stem}.png"}}


def label_studio_json(root):
    tasks = [label_studio_task(stem, [label_studio_region(*each) for each in OBJECTS[stem]]) for stem in OBJECTS]
    return write_json(root / "project-1.json", tasks)


def label_studio_json_min(root):
    rows = []
    for number, (stem, objects) in enumerate(OBJECTS.items(), 1):
        regions = [
            label_studio_region(*each) | {"original_width": WIDTH, "original_height": HEIGHT} for each in objects
        ]
        row = {"photo": f"/data/local-files/?d=day%5C{stem}.png", "id": number, "annotation_id": number}
        rows.append(row | ({"label": regions} if regions else {}))
    write_json(root / "project-1.json", rows)
    return root


def labelme_file(path, shapes, **more):
    """Write shapes that are given as label, shape_type, points and perhaps group_id."""
    entries = [dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=False)) for shape in shapes]
    content = {"version": "5.4.1", "flags": {}, "shapes": entries, "imagePath": f"..\\images\\{path.stem}.png"}
    return write_json(path, content | {"imageData": "iVBORw0KGgo=", "imageHeight": HEIGHT, "imageWidth": WIDTH, **more})


def labelme_json(root):
    for stem, objects in OBJECTS.items():
        shapes = [(name, "rectangle", [[right, top], [left, bottom]]) for name, (left, top, right, bottom) in objects]
        labelme_file(root / f"{stem}.json", shapes)
    return root


def labelme_voc(root):
    _voc(root / "Annotations", lambda box: [box[2], box[1], box[0], box[3]], head="<database/><annotation/><image/>")
    write(root / "class_names.txt", "\n".join(["_background_", *NAMES]))
    return root


def labelme_coco(root):
    names = ["_background_", *NAMES]
    categories = [{"id": number, "name": name, "supercategory": None} for number, name in enumerate(names)]
    _coco(root / "annotations.json", categories, _bbox, file_name="JPEGImages\\{}.jpg")
    return root


def ultralytics_named_yaml(root):
    _yolo_files(root / "labels/val", lambda box: [*_fractions(_diamond(box)), 0.87])
    write(root / "kitchen.yml", f"path: ../datasets/kitchen\nval: images/val\ntest:\nnames: {NAMES}\n")
    return root / "labels/val"


def dota(root):
    for stem, objects in OBJECTS.items():
        rows = [" ".join(map(str, [*np.ravel(_diamond(box)), name, 0])) for name, box in objects]
        write(root / f"labelTxt/{stem}.txt", "\n".join(["imagesource:camera", "gsd:null", *rows]))
    return root


EXPORTS = [
    *(cvat_images, cvat_video, cvat_coco, cvat_voc, cvat_yolo, cvat_tracks, cvat_oriented, cvat_pose, cvat_mot),
    *(cvat_upright_voc, label_img_voc),
    *(roboflow_coco, roboflow_darknet, roboflow_yolo, roboflow_csv, roboflow_createml),
    *(label_studio_yolo, label_studio_coco, label_studio_voc, label_studio_json, label_studio_json_min),
    *(labelme_json, labelme_voc, labelme_coco, ultralytics_named_yaml, dota),
]


def expected_objects(export):
    """Return what `objects_of` gives for an export. MOT has no row for a frame without objects."""
    return [objects for objects in OBJECTS.values() if objects or export is not cvat_mot]
