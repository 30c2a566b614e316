"""Writers of label files in each format, for frames of 320x320.

Each takes `annotations` as {image's name: [(class, [x1, y1, x2, y2]), ...]}, and returns the path to give as --labels.
An object with a third item is flagged: as a crowd in COCO, and as difficult in VOC and MOT.
"""

import json
from xml.sax.saxutils import escape

import cv2

from support.spotter import NAMES

SIDE = 320


def write(path, text):
    """Write a text file, with its folders, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def folder_of(path, images):
    """Write {name: pixels} as image files, and return their folder."""
    for name, pixels in images.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path / name), pixels)
    return path


def coco(path, annotations, names=NAMES, size=(SIDE, SIDE)):
    """Write a COCO file whose ids are neither dense nor in order."""
    category_ids = {name: 90 - 7 * index for index, name in enumerate(names)}
    images = []
    entries = []
    for number, (file, objects) in enumerate(annotations.items()):
        image_id = 5000 - 3 * number
        images.append({"id": image_id, "file_name": file, "width": size[0], "height": size[1]})
        for name, (left, top, right, bottom), *flag in objects:
            entries.append(
                {
                    "id": len(entries) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[name],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": 1 if flag else 0,
                }
            )
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    content = {"info": {}, "images": images, "annotations": entries, "categories": categories}
    return write(path.with_suffix(".json"), json.dumps(content, indent=1))


def voc(path, annotations, size=(SIDE, SIDE)):
    """Write a folder of Pascal VOC files."""
    for file, objects in annotations.items():
        text = f"<annotation>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        for name, (left, top, right, bottom), *flag in objects:
            box = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            text += f"<object><name>{escape(name)}</name><difficult>{1 if flag else 0}</difficult>"
            text += f"<bndbox>{box}</bndbox></object>\n"
        write((path / file).with_suffix(".xml"), text + "</annotation>\n")
    return path


def yolo(path, annotations, names=NAMES[::-1], listed=True):
    """Write a folder of YOLO files, and if `listed` their classes.txt."""
    for file, objects in annotations.items():
        text = ""
        for name, (left, top, right, bottom) in objects:
            centre_and_size = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
            fractions = " ".join(str(pixels / SIDE) for pixels in centre_and_size)
            text += f"{names.index(name)} {fractions}\n"
        write((path / file).with_suffix(".txt"), text)
    if listed:
        write(path / "classes.txt", "\n".join(names))
    return path


def mot(path, annotations):
    """Write a MOT sequence. The images' names are not used: they are the frames in order."""
    text = ""
    for frame, objects in enumerate(annotations.values(), 1):
        for name, (left, top, right, bottom), *flag in objects:
            box = f"{left + 1},{top + 1},{right - left},{bottom - top}"
            text += f"{frame},1,{box},{0 if flag else 1},{NAMES.index(name) + 1},1\n"
    write(path / "gt/labels.txt", "\n".join(NAMES))
    return write(path / "gt/gt.txt", text)
