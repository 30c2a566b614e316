"""COCO's JSON."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from jsk_dl_perception.datasets.labels.annotations import (
    CROWD,
    DIFFICULT,
    MAX_FILE_BYTES,
    NORMAL,
    Annotations,
    Labels,
    table,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text

_Annotation = tuple[Any, ...]


def read_coco(path: Path) -> Labels:
    """Every entry of `images` is a labelled frame, also one without annotations."""
    try:
        content = json.loads(read_text(path, MAX_FILE_BYTES), object_hook=_slim)
    except InputError:
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid JSON: {one_line(error)}") from None
    keys = ("images", "annotations", "categories")
    if missing := [key for key in keys if not isinstance(content, dict) or not isinstance(content.get(key), list)]:
        raise InputError(f"{path} is not a COCO label file: it has no list {missing[0]!r}")
    labels = Labels(str(path), "coco", lists_classes=True)
    where = ""
    classes = dict[str, int]()
    rows = defaultdict[str, list[Any]](list)
    sheets = dict[str, Annotations]()
    try:
        for place, category in enumerate(content["categories"]):
            where = f"categories[{place}]"
            _add(classes, category["id"], labels.index(_name(category["name"])))
            labels.category_ids.setdefault(labels.names[classes[str(category["id"])]], category["id"])
        for place, image in enumerate(content["images"]):
            where = f"images[{place}]"
            size = (int(image.get("width") or 0), int(image.get("height") or 0))
            sheet = Annotations(table([]), image["file_name"].strip(), size=size if all(size) else None, id=image["id"])
            _add(sheets, image["id"], sheet)
        for place, annotation in enumerate(content["annotations"]):
            where = f"annotations[{place}]"
            if not isinstance(annotation, tuple):
                raise KeyError(next(key for key in ("image_id", "category_id", "bbox") if key not in annotation))
            image_id, category_id, box, kind, area = annotation
            if image_id not in sheets or category_id not in classes:
                lacking = f"image {image_id}" if image_id not in sheets else f"category {category_id}"
                labels.problems.append(f"{where}: there is no {lacking}; left out")
                continue
            # Tools that label whole images or keypoints leave the box empty.
            x, y, width, height = map(float, box or [0] * 4)
            rows[image_id].append(((x, y, x + width, y + height), classes[category_id], kind, float(area), 1))
            content["annotations"][place] = None
    except KeyError as error:
        raise InputError(f"{path}: {where} has no {error}") from None
    except (AttributeError, OverflowError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{path}: {where} cannot be read: {one_line(error)}") from None
    for image_id, objects in rows.items():
        sheets[image_id].objects = table(objects)
    labels.sheets = list(sheets.values())
    if isinstance(info := content.get("info"), dict) and info.get("model_labelled"):
        labels.model_labelled = len(sheets)
    return labels


def _slim(entry: dict[str, Any]) -> dict[str, Any] | _Annotation:
    """Drops an annotation's outline as soon as it is parsed, since outlines are most of a file."""
    for key in ("id", "image_id", "category_id"):
        # A table of floats writes its ids as 7.0.
        if isinstance(number := entry.get(key), float) and number.is_integer():
            entry[key] = int(number)
    if not {"image_id", "category_id", "bbox"} <= entry.keys():
        return entry
    flags = [entry.get(key) not in (None, 0, "0") for key in ("iscrowd", "ignore", "difficult")]
    kind = CROWD if flags[0] else DIFFICULT if any(flags) else NORMAL
    # Some tools write an area of 0 for every box.
    return str(entry["image_id"]), str(entry["category_id"]), entry["bbox"], kind, entry.get("area") or math.nan


def _name(given: object) -> str:
    if not isinstance(given, str | int) or not str(given).strip():
        raise ValueError(f"{given!r} is no name")
    return str(given)


def _add(known: dict[str, Any], key: object, value: object) -> None:
    if isinstance(key, bool) or not isinstance(key, int | str):
        raise TypeError(f"the id {key!r} is neither a whole number nor text")
    if str(key) in known:
        raise ValueError(f"the id {key!r} stands twice")
    known[str(key)] = value
