"""The reader of YOLO's labels: a text file for each image, with a row for each object."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.labels.formats.data_yaml import DataYaml, is_data_yaml
from jsk_dl_perception.datasets.labels.formats.image_lists import read_list
from jsk_dl_perception.datasets.labels.formats.parsing import EXPORT_ADVICE, class_name
from jsk_dl_perception.datasets.labels.formats.text_rows import (
    is_row_of_numbers,
    read_lines,
    split_cells,
    without_titles,
)
from jsk_dl_perception.datasets.labels.formats.yolo_names import read_class_names
from jsk_dl_perception.datasets.labels.formats.yolo_rows import BOX_VALUES, Row, RowLayout, find_row_layout
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

#: A box may reach outside its frame, but a value above this is no fraction of it.
MAX_FRACTION = 2
#: Beside `labels/`, it lists the images whose labels a model made.
MARK_FILE = "model_labelled.txt"


def read_yolo(root: Path, files: Sequence[Path], name_files: Sequence[Path], names: Sequence[str] | None) -> Labels:
    """Read one text file for each frame. An empty one is a frame without objects. Raises InputError for a bad line.

    `name_files` are those of `find_name_files`. Given `names` take the place of theirs.
    """
    labels = Labels(str(root), "yolo", relative=True)
    rows_by_file = _read_rows(files, labels.problems)
    all_rows = [row for rows in rows_by_file.values() for row in rows]
    if all_rows and all(max(row.values[:BOX_VALUES]) > MAX_FRACTION for row in all_rows):
        raise InputError(f"{all_rows[0].where}: these are pixels, but YOLO's values are fractions of the image")

    names = names or read_class_names(root, name_files, labels.problems)
    labels.declare_classes(names or [])
    long_rows = [row for row in all_rows if row.is_long]
    needs_data_yaml = long_rows or not names
    data_yamls = [DataYaml(file) for file in name_files if is_data_yaml(file)] if needs_data_yaml else []
    layout = find_row_layout(long_rows, data_yamls) if long_rows else RowLayout({})
    if described := next((each for each in data_yamls if layout.pose_shapes and each.keypoint_shape), None):
        labels.keypoint_names = described.keypoint_names
        labels.keypoint_sigmas = described.keypoint_sigmas(labels.problems)
    if not names and data_yamls and (class_count := data_yamls[0].class_count):
        # The classes are known by number only, so they do not count as listed.
        names = [str(number) for number in range(class_count)]
        for name in names:
            labels.add_class(name)

    marked = _marked_files(files)
    for path, rows in rows_by_file.items():
        objects = [layout.parse(row, labels.add_class(class_name(row.class_number, names, row.where))) for row in rows]
        labels.frames.append(Annotations(annotation_table(objects), str(path), is_model_labelled=path in marked))
    return labels


def mark_line(image_path: str) -> str:
    """Return an image's path as a line of MARK_FILE, which is UTF-8 whatever the path is."""
    return " ".join(image_path.encode(errors="replace").decode().replace("\\", "/").split())


def find_mark_files(files: Sequence[Path]) -> list[Path]:
    """Return the lists of model-labelled images that go with these label files."""
    folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    return sorted(filter(os.path.isfile, (each.with_name(MARK_FILE) for each in folders if each.name == "labels")))


def _marked_files(files: Sequence[Path]) -> set[Path]:
    """Return the label files whose images are listed as model-labelled, in whichever subfolder they now are."""
    marked = set()
    for mark_file in find_mark_files(files):
        stems = {PurePosixPath(mark_line(line)).stem for line in read_list(mark_file)}
        folder = mark_file.with_name("labels")
        marked |= {file for file in files if mark_line(file.stem) in stems and file.is_relative_to(folder)}
    return marked


def _read_rows(files: Sequence[Path], problems: list[str]) -> dict[Path, list[Row]]:
    """Return each label file's rows. Data sets also hold lists of images and notes, which are passed over."""
    rows_by_file = {}
    for path in files:
        lines = read_lines(path)
        if not lines or any(map(is_row_of_numbers, lines.values())):
            numbered = without_titles(lines).items()
            rows_by_file[path] = [_parse_row(line, f"{path}, line {number}") for number, line in numbered]
        elif not all(line.strip().lower().endswith(IMAGE_SUFFIXES) for line in lines.values()):
            problems.append(f"{path}: no line starts with a class number and a box; passed over")
    return rows_by_file


def _parse_row(line: str, where: str) -> Row:
    try:
        class_number, *values = map(float, split_cells(line))
        if len(values) < BOX_VALUES or not class_number.is_integer() or class_number < 0:
            raise ValueError
    except ValueError:
        raise InputError(
            f"{where}: expected `class x y width height` or a polygon, but found {line.strip()[:60]!r}; {EXPORT_ADVICE}"
        ) from None
    # An array takes a quarter of a list's memory, and a data set may have a million polygons.
    return Row(where, int(class_number), array("d", values))
