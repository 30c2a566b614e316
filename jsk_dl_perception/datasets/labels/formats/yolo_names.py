"""Finding and reading the files that name a YOLO data set's classes. Each tool has its own, in a place of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.datasets.labels.formats.data_yaml import YAML_SUFFIXES, DataYaml, is_data_yaml
from jsk_dl_perception.datasets.labels.formats.parsing import naming_faults, parse_list, parse_name, read_json
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.limits import MAX_CLASSES
from jsk_dl_perception.models.names import read_names

_LABEL_STUDIO_NOTES = "notes.json"
#: The first that a folder has counts.
NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "_darknet.labels", "classes.names")
# The folders that tools put between the names and the labels.
_LAYOUT_FOLDER = re.compile(r"labels|images|obj.*|default|(train|val|valid|validation|test)\d*", re.IGNORECASE)
_DATA_YAML_KEY = re.compile(r"^(names|nc) *:", re.MULTILINE)


def find_name_files(root: Path, label_files: Sequence[Path]) -> list[Path]:
    """Return the files that describe the labels below `root`: those in `root`, else those nearest to each label.

    A data.yaml further up is returned too, since only that tells keypoints from polygons.
    """
    by_folder: dict[Path, list[Path]] = {}
    found = []
    for label_folder in dict.fromkeys(file.parent for file in label_files):
        files = []
        for folder in _folders_to_search(root, label_folder):
            if folder not in by_folder:
                by_folder[folder] = _name_files_in(folder)
            files += by_folder[folder]
        for nearest in (*files[:1], *[file for file in files if is_data_yaml(file)][:1]):
            found += by_folder[nearest.parent]
    return list(dict.fromkeys(found))


def _folders_to_search(root: Path, label_folder: Path) -> list[Path]:
    chain = [label_folder, *label_folder.parents]
    depth = chain.index(root) + 1 if root in chain else 1
    # Ultralytics keeps data.yaml above labels/val, and Roboflow above valid/labels.
    if "labels" in (nearby := [folder.name for folder in chain[: depth + 1]]):
        depth = max(depth, nearby.index("labels") + 2)
    return list(dict.fromkeys([root, *chain[: depth + 1]]))


def _name_files_in(folder: Path) -> list[Path]:
    files = [folder / name for name in NAME_FILES if os.path.isfile(folder / name)]
    notes = folder / _LABEL_STUDIO_NOTES
    if os.path.isfile(notes) and '"categories"' in read_text(notes):
        files.append(notes)
    if not any(map(is_data_yaml, files)):
        # Ultralytics' own data sets name the file after themselves.
        others = sorted(path for suffix in YAML_SUFFIXES for path in folder.glob(f"[!.]*{suffix}"))
        files += [path for path in others if _names_classes(path)]
    return files


def _names_classes(path: Path) -> bool:
    """Return whether a YAML file that may be unrelated is a data.yaml."""
    with suppress(InputError):
        return os.path.isfile(path) and bool(_DATA_YAML_KEY.search(read_text(path)))
    return False


def read_class_names(root: Path, name_files: Sequence[Path], problems: list[str]) -> list[str] | None:
    """Return the names in the files that `find_name_files` found, or None if they have none.

    Raises InputError if a file is bad, or if parts of the data set number their classes differently.
    """
    names_by_file: dict[Path, list[str]] = {}
    # The names in the folder that was given win over all. Otherwise those nearer to the labels win.
    folders = dict.fromkeys(file.parent for file in name_files)
    for folder in sorted(folders, key=lambda folder: (folder != root, -len(folder.parts))):
        if not any(file.parent == root or folder in file.parents for file in names_by_file):
            names_by_file.update(_read_folder([file for file in name_files if file.parent == folder]))
    files = list(names_by_file)
    if not files:
        return None
    for other in files[1:]:
        if names_by_file[other] != names_by_file[files[0]]:
            raise InputError(f"{files[0]} and {other} name different classes; give the right one as --truth-names")
    if files[0].parent in root.parents:
        between = root.relative_to(files[0].parent).parts
        if not all(map(_LAYOUT_FOLDER.fullmatch, between)):
            problems.append(f"{root} has no class names, so those of {files[0]} are used")
    return names_by_file[files[0]]


def _read_folder(files: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield those of one folder's files that count, with their names."""
    notes = files[0].with_name(_LABEL_STUDIO_NOTES)
    by_id = _read_notes(notes) if notes in files else {}
    for file in files:
        names = None
        if file != notes:
            names = DataYaml(file).names if is_data_yaml(file) else read_names(str(file))
        # Label Studio's classes.txt is in the wrong order where the project gives its classes ids of their own.
        if file == notes or list(by_id) != list(range(len(by_id))):
            names = [by_id.get(class_id, "") for class_id in range(max(by_id, default=-1) + 1)]
        if names:
            yield file, names
            if file.name in NAME_FILES:
                return


def _read_notes(path: Path) -> dict[int, str]:
    with naming_faults(str(path)):
        categories = parse_list(read_json(path)["categories"])
        by_id = {int(category["id"]): parse_name(category["name"]) for category in categories}
        if not all(0 <= class_id < MAX_CLASSES for class_id in by_id):
            raise ValueError(f"an id is not from 0 to {MAX_CLASSES - 1}")
    return by_id
