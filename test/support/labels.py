"""Label files in each format, from {image's name: [(class, [x1, y1, x2, y2], flag?), ...]} for frames of 320x320."""

import json
from xml.sax.saxutils import escape

import cv2

from support.spotter import NAMES


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def folder_of(path, pictures):
    for name, pixels in pictures.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path / name), pixels)
    return path


def coco(path, sheets, names=NAMES, size=(320, 320)):
    """Its ids are neither dense nor in order."""
    ids = {name: 90 - 7 * index for index, name in enumerate(names)}
    images = []
    annotations = []
    for number, (file, objects) in enumerate(sheets.items()):
        images.append({"id": 5000 - 3 * number, "file_name": file, "width": size[0], "height": size[1]})
        for name, (x, y, right, bottom), *flag in objects:
            box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y), "iscrowd": len(flag)}
            annotations.append(
                {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": ids[name], **box}
            )
    content = {"info": {}, "images": images, "annotations": annotations}
    content["categories"] = [{"id": number, "name": name} for name, number in ids.items()]
    return write(path.with_suffix(".json"), json.dumps(content, indent=1))


def voc(path, sheets, size=(320, 320)):
    for file, objects in sheets.items():
        text = f"<annotation>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        for name, (x, y, right, bottom), *flag in objects:
            box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            text += f"<object><name>{escape(name)}</name><difficult>{len(flag)}</difficult>"
            text += f"<bndbox>{box}</bndbox></object>\n"
        write((path / file).with_suffix(".xml"), text + "</annotation>\n")
    return path


def yolo(path, sheets, names=NAMES[::-1], listed=True):
    for file, objects in sheets.items():
        rows = [
            (names.index(n), (x + r) / 640, (y + b) / 640, (r - x) / 320, (b - y) / 320) for n, (x, y, r, b) in objects
        ]
        write((path / file).with_suffix(".txt"), "".join(" ".join(map(str, row)) + "\n" for row in rows))
    if listed:
        write(path / "classes.txt", "\n".join(names))
    return path


def mot(path, sheets):
    """The sheets are the frames in order."""
    rows = [
        f"{frame},1,{x + 1},{y + 1},{right - x},{bottom - y},{1 - len(flag)},{NAMES.index(name) + 1},1\n"
        for frame, objects in enumerate(sheets.values(), 1)
        for name, (x, y, right, bottom), *flag in objects
    ]
    write(path / "gt/labels.txt", "\n".join(NAMES))
    return write(path / "gt/gt.txt", "".join(rows))
