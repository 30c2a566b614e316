"""Recognising which format a file or folder of labels has, and finding all of its files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import LabelFormat
from jsk_dl_perception.datasets.labels.formats.box_lists import CSV_TITLE
from jsk_dl_perception.datasets.labels.formats.data_yaml import DataYaml, is_data_yaml
from jsk_dl_perception.datasets.labels.formats.dota import LABEL_FOLDER, is_dota
from jsk_dl_perception.datasets.labels.formats.instance_maps import class_maps, instance_maps
from jsk_dl_perception.datasets.labels.formats.parsing import MAX_FILE_BYTES, files_by_suffix, first_file, read_json
from jsk_dl_perception.datasets.labels.formats.text_rows import find_mot_names, is_row_of_numbers, split_cells
from jsk_dl_perception.datasets.labels.formats.voc import find_voc_names
from jsk_dl_perception.datasets.labels.formats.yolo import MARK_FILE, MAX_FRACTION, find_mark_files
from jsk_dl_perception.datasets.labels.formats.yolo_names import NAME_FILES, find_name_files
from jsk_dl_perception.datasets.labels.manifest import MANIFEST_NAME
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text

#: What the text of each JSON format has. It is searched and not parsed, which would take as long as reading the labels.
#: Of several formats in one folder, the first is read.
_JSON_PATTERNS: dict[LabelFormat, tuple[str, ...]] = {
    "labelme": (r"\A\s*\{", r'"shapes"\s*:\s*\[', r'"(imagePath|imageData|points)"\s*:'),
    "coco": (r"\A\s*\{", r'"images"\s*:\s*\[', r'"annotations"\s*:\s*\['),
    "label_studio": (r"\A\s*\[", r'"(original_width|annotation_id|was_cancelled|completed_by)"\s*:'),
    "createml": (r"\A\s*\[", r'"annotations?"\s*:\s*\[', r'"coordinates"\s*:'),
}
_XML_ROOT = re.compile(r"<(annotations?)[\s/>]")
# A folder of JSON may hold notes as text: one for each JSON file, and this many more.
_MAX_SPARE_NOTES = 2
_MIN_MOT_COLUMNS = 6


@dataclass(frozen=True)
class LabelFiles:
    """The files of one set of labels."""

    format: LabelFormat
    #: The folder that was given, or that of the file.
    root: Path
    #: Those that hold the objects.
    annotations: Sequence[Path]
    #: Those that name the classes.
    name_files: Sequence[Path] = ()
    #: The others that are read: lists of images, class maps, and the instance maps of VOC's boxes.
    others: Sequence[Path] = ()
    #: Why files that may be labels were passed over.
    problems: Sequence[str] = ()
    #: False if the format is only the commonest for the file's suffix.
    is_recognised: bool = True

    @property
    def files(self) -> list[Path]:
        """All that reading them opens."""
        marks = find_mark_files(self.annotations) if self.format == "yolo" else []
        manifests = [self.manifest_file] if self.manifest_file else []
        return [*self.annotations, *self.name_files, *self.others, *marks, *manifests]

    @property
    def manifest_file(self) -> Path | None:
        """The manifest of `jsk-dl extract`, if the labels are in a folder that it made."""
        return first_file([self.root, self.root.parent], [MANIFEST_NAME])


def find_label_files(path: Path) -> LabelFiles | None:
    """Return the labels of the one format that a file or folder most likely holds, or None if it has none.

    Raises InputError for a file that is too large, and for a bad data.yaml.
    """
    if is_data_yaml(path):
        files, lists = DataYaml(path).label_files()
        return LabelFiles("yolo", path.parent, _without_notes(files), [path], lists)
    root = path if path.is_dir() else path.parent
    found = files_by_suffix(path, (".xml", ".json", ".txt", ".csv"))
    text_files = _without_notes(found[".txt"])
    if mot_files := [file for file in text_files if file.parts[-2:] == ("gt", "gt.txt")]:
        return _mot_files(root, mot_files)
    # A VOC folder also has lists of images as text.
    if in_xml := _find_xml(root, found[".xml"]):
        return in_xml
    in_json = _find_json(root, found[".json"])
    if in_json and len(text_files) <= len(in_json.annotations) + _MAX_SPARE_NOTES:
        return in_json
    has_rows = any(map(_first_row, text_files))
    if not has_rows and (in_lists := in_json or _find_csv(root, found[".csv"])):
        return in_lists
    maps = instance_maps(path)
    converted_to_yolo = {file.stem for file in maps} & {file.stem for file in text_files}
    if maps and not converted_to_yolo:
        return instance_files(root)
    if in_dota := _find_dota(root, text_files):
        return in_dota
    single_file = text_files[0] if [file.name for file in text_files] == ["gt.txt"] else path
    if single_file.suffix.lower() in (".txt", ".csv") and not single_file.is_dir() and _is_mot(single_file):
        return _mot_files(root, [single_file])
    # An empty file is a frame without objects.
    if has_rows or not all(map(_peek, text_files)):
        return yolo_files(root, text_files)
    return _unknown_files(root, found) or (yolo_files(root, text_files) if text_files else None)


def yolo_files(root: Path, files: Sequence[Path]) -> LabelFiles:
    """Return YOLO's text files together with those that name their classes."""
    return LabelFiles("yolo", root, files, find_name_files(root, files))


def instance_files(root: Path) -> LabelFiles:
    """Return the instance maps of a data set together with its class maps and names."""
    return LabelFiles("instances", root, instance_maps(root), find_voc_names(root), class_maps(root))


def _mot_files(root: Path, files: Sequence[Path]) -> LabelFiles:
    return LabelFiles("mot", root, files, find_mot_names(files[0]))


def _without_notes(text_files: Sequence[Path]) -> list[Path]:
    notes = (*NAME_FILES, MARK_FILE)
    return [file for file in text_files if file.name not in notes and not file.name.startswith("README.")]


def _unknown_files(root: Path, found: dict[str, list[Path]]) -> LabelFiles | None:
    """Return a file of no known format as one of the commonest, whose reader then says what is wrong with it."""
    candidates: dict[LabelFormat, list[Path]] = {
        "voc": found[".xml"],
        "coco": [file for file in found[".json"] if file.name != "notes.json"],
        "csv": found[".csv"],
    }
    for label_format, files in candidates.items():
        if files:
            return LabelFiles(label_format, root, files[:1], is_recognised=False)
    return None


def _peek(path: Path) -> str:
    """Return a file's text, or nothing if it has none: it may be unrelated. Raises InputError if it is too large."""
    # A pipe can be read only once.
    if not os.path.isfile(path):
        return ""
    try:
        return read_text(path, MAX_FILE_BYTES)
    except InputError:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise
        return ""


def _xml_root(path: Path) -> str | None:
    match = _XML_ROOT.search(_peek(path))
    return match[1] if match else None


def _find_xml(root: Path, files: Sequence[Path]) -> LabelFiles | None:
    tag = next(filter(None, map(_xml_root, files)), None)
    if tag == "annotations":
        return LabelFiles("cvat", root, [file for file in files if _xml_root(file) == tag])
    return LabelFiles("voc", root, files, find_voc_names(root), instance_maps(root)) if tag else None


def _json_format(path: Path) -> LabelFormat | None:
    text = _peek(path)
    for label_format, patterns in _JSON_PATTERNS.items():
        if all(re.search(pattern, text) for pattern in patterns):
            return label_format
    return None


def _find_json(root: Path, files: Sequence[Path]) -> LabelFiles | None:
    """Return the JSON files of one format. Other JSON, such as an earlier result, is passed over."""
    by_format = defaultdict[LabelFormat | None, list[Path]](list)
    for file in files:
        by_format[_json_format(file)].append(file)
    formats = [each for each in _JSON_PATTERNS if each in by_format]
    if not formats:
        return None
    problems = [f"{by_format[other][0]} has labels of another format; passed over" for other in formats[1:]]
    # Among one file for each image, one that is damaged beyond recognition would go unnoticed.
    if formats[0] == "labelme":
        for file in filter(os.path.isfile, by_format[None]):
            try:
                read_json(file)
            except InputError as error:
                problems.append(f"{error}; passed over")
    return LabelFiles(formats[0], root, by_format[formats[0]], problems=problems)


def _find_csv(root: Path, files: Sequence[Path]) -> LabelFiles | None:
    tables = [file for file in files if CSV_TITLE.search(text := _peek(file)) and "filename" in text.lower()]
    return LabelFiles("csv", root, tables) if tables else None


def _find_dota(root: Path, files: Sequence[Path]) -> LabelFiles | None:
    """Return the text files of the folders that hold DOTA's labels. A folder's first file with content tells."""
    by_folder: dict[Path, bool | None] = {}
    for file in files:
        if by_folder.get(file.parent) is None:
            by_folder[file.parent] = is_dota(file, _peek(file))
    if not any(by_folder.values()):
        return None
    # A split may have nothing but empty files.
    folders = {folder for folder, told in by_folder.items() if told or (told is None and folder.name == LABEL_FOLDER)}
    return LabelFiles("dota", root, [file for file in files if file.parent in folders])


def _first_row(path: Path) -> list[str]:
    """Return the cells of a text file's first row of numbers, if it has one."""
    return split_cells(next(filter(is_row_of_numbers, _peek(path).split("\n")), ""))


def _is_mot(path: Path) -> bool:
    """Return whether a single file is MOT's and not YOLO's: its first row has a track's id and a box in pixels."""
    if path.name == "gt.txt" or path.suffix.lower() == ".csv":
        return True
    cells = _first_row(path)
    try:
        return len(cells) >= _MIN_MOT_COLUMNS and max(abs(float(cell)) for cell in cells[1:5]) > MAX_FRACTION
    except ValueError:
        return len(cells) >= _MIN_MOT_COLUMNS
