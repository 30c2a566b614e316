"""Telling whether `extract` made a folder, and in which format."""

import os
import re
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED
from jsk_dl_perception.datasets.labels.formats.coco import MARK_KEY
from jsk_dl_perception.datasets.labels.formats.parsing import child_text, read_json, read_xml
from jsk_dl_perception.datasets.labels.manifest import MANIFEST_NAME, Manifest, read_manifest
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.prelabels import WRITERS, PrelabelWriter, VocPrelabelWriter
from jsk_dl_perception.evaluation.prelabels.coco import FILE_NAME
from jsk_dl_perception.files import files_below
from jsk_dl_perception.images.files import IMAGE_SUFFIXES
from jsk_dl_perception.writing import TEMPORARY_PREFIX

NO_LABELS = "none"
FORMATS = (*WRITERS, NO_LABELS)
# The file of a bag's frame, or of a video's.
_FRAME_FILE = re.compile(r"\w+_\d+_\d{9}(_\d+)?\.(jpg|png)|\w+_\d{6,7}\.png")


def open_manifest(folder: Path, given_format: str | None) -> Manifest:
    """Return a folder's manifest, which for one without that file has nothing but the format.

    Raises InputError if the folder holds something else, or is in another format than the given one.
    """
    path = folder / MANIFEST_NAME
    manifest = read_manifest(path) if path.exists() else Manifest()
    if not manifest.label_format:
        content = [name for name in os.listdir(folder) if not name.startswith((TEMPORARY_PREFIX, MANIFEST_NAME))]
        found = _format_without_manifest(folder) if content else given_format or "coco"
        if not found:
            raise InputError(f"{folder} is not empty, and `extract` did not make it; give a new folder")
        manifest.label_format = found
    if manifest.label_format not in FORMATS:
        raise InputError(f"{path} has the unknown format {manifest.label_format!r:.40}")
    if given_format not in (None, manifest.label_format):
        raise InputError(
            f"{folder} was made with --format {manifest.label_format}, so {given_format} cannot be added; "
            "leave out --format, or give a new folder"
        )
    return manifest


def image_files(folder: Path) -> list[Path]:
    """Return the images at any depth of a folder, which need not exist."""
    files = files_below(folder) if folder.is_dir() else []
    return sorted(file for file in files if file.suffix.lower() in IMAGE_SUFFIXES)


def _format_without_manifest(folder: Path) -> str | None:
    """Return the format of a folder from a release that wrote no manifest, or None if it does not look like one.

    A labelling tool may have dropped the mark, so images that are named as frames will do too.
    """
    annotations = folder / VocPrelabelWriter.LABEL_FOLDER
    if annotations.is_dir():
        is_ours = _holds_frames(folder / VocPrelabelWriter.IMAGE_FOLDER)
        return "voc" if is_ours or any(map(_has_voc_mark, files_below(annotations))) else None
    images = folder / PrelabelWriter.IMAGE_FOLDER
    if (folder / FILE_NAME).exists():
        return "coco" if _holds_frames(images) or _has_coco_mark(folder / FILE_NAME) else None
    is_alone = [name for name in os.listdir(folder) if not name.startswith(".")] == [images.name]
    return NO_LABELS if is_alone and _holds_frames(images) else None


def _holds_frames(folder: Path) -> bool:
    names = [file.relative_to(folder).as_posix() for file in image_files(folder)]
    return bool(names) and all(map(_FRAME_FILE.fullmatch, names))


def _has_voc_mark(path: Path) -> bool:
    with suppress(InputError):
        return child_text(read_xml(path), "source/annotation").startswith(MODEL_LABELLED)
    return False


def _has_coco_mark(path: Path) -> bool:
    content = read_json(path)
    info = content.get("info") if isinstance(content, dict) else None
    return isinstance(info, dict) and (MARK_KEY in info or str(info.get("description")).startswith(MODEL_LABELLED))
