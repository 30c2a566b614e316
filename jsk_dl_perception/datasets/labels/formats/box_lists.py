"""The readers of two plain lists of boxes in pixels, which Roboflow exports: TensorFlow's CSV, and CreateML's JSON."""

import csv
import io
import re
from collections import defaultdict
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import Annotation, Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.outlines import box_from_centre, enclosing_box, pair_up
from jsk_dl_perception.datasets.labels.formats.parsing import (
    EXPORT_ADVICE,
    MAX_FILE_BYTES,
    image_path,
    naming_faults,
    parse_list,
    parse_name,
    parse_size,
    read_json,
)
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = ("filename", "class", *_EDGES)
#: Finds the row of column titles, by one of them and the delimiter beside it.
CSV_TITLE = re.compile(r'\bxmin[" ]*([,;\t])|([,;\t])[" ]*xmin\b', re.IGNORECASE)


def read_csv(path: Path) -> Labels:
    """Read a table with a row for each object. A row with only a file's name is a frame without objects.

    Raises InputError, which names the line at fault.
    """
    labels = Labels(str(path), "csv")
    objects = defaultdict[str, list[Annotation]](list)
    sizes = {}
    for number, row in _read_rows(path).items():
        with naming_faults(f"{path}, line {number}"):
            if not row.get("filename"):
                raise KeyError("filename")
            image = image_path(row["filename"], path)
            sizes[image] = parse_size(row.get("width"), row.get("height"))
            if any(row.get(column) for column in ("class", *_EDGES)):
                box = enclosing_box(pair_up([float(row[edge]) for edge in _EDGES]))
                objects[image].append(Annotation(box, labels.add_class(parse_name(row["class"]))))
    edges = [edge for of_image in objects.values() for each in of_image for edge in each.box]
    if edges and max(edges) <= 1:
        raise InputError(f"{path} has fractions of the image, but its boxes must be in pixels")
    labels.frames = [Annotations(annotation_table(objects[image]), image, size=size) for image, size in sizes.items()]
    return labels


def _read_rows(path: Path) -> dict[int, dict[str, str]]:
    """Return the rows below the column titles that are not empty, by line number."""
    text = read_text(path, MAX_FILE_BYTES)
    title = CSV_TITLE.search(text)
    reader = csv.reader(io.StringIO(text), delimiter=title[1] or title[2] if title else ",", skipinitialspace=True)
    lines = {}
    try:
        for cells in reader:
            lines[reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {one_line(error)}") from None
    titles: list[str] = []
    rows = {}
    for number, cells in lines.items():
        lowered = [cell.lower() for cell in cells]
        # Files that were joined end to end repeat their titles.
        if set(_COLUMNS) <= set(lowered):
            titles = lowered
        elif titles and any(cells):
            if any(cells[len(titles) :]):
                raise InputError(f"{path}, line {number}: there are more cells than column titles")
            rows[number] = dict(zip(titles, cells, strict=False))
    if not titles:
        raise InputError(f"{path} needs the column titles {', '.join(_COLUMNS)}; {EXPORT_ADVICE}")
    return rows


def read_createml(path: Path) -> Labels:
    """Read a list of images, each with boxes that are given by their centre and size. Raises InputError."""
    labels = Labels(str(path), "createml")
    with naming_faults(str(path)):
        entries = parse_list(read_json(path))
    for number, entry in enumerate(entries, 1):
        with naming_faults(f"{path}: image {number}"):
            objects = []
            # Apple's own tools take both spellings of each key.
            for each in parse_list(entry["annotation"] if "annotation" in entry else entry["annotations"]):
                box = box_from_centre(*(float(each["coordinates"][key]) for key in ("x", "y", "width", "height")))
                objects.append(Annotation(box, labels.add_class(parse_name(each["label"]))))
            image = image_path(entry.get("imagefilename") or entry["image"], path)
        labels.frames.append(Annotations(annotation_table(objects), image))
    return labels
