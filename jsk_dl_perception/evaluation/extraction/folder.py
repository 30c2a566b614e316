"""The folder that `extract` writes: which frames it has or once had, and adding one with its labels.

An image goes into the manifest first, then into its file, and then it gets its labels. A record `saved` follows once
those are on the disk. So the next run can tell what a kill has left half done from what a person has deleted.
"""

import json
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from jsk_dl_perception.datasets.labels.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    ExtractedImage,
    Manifest,
    without_suffix,
)
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.extraction.frames import NamedFrame, pixel_digest
from jsk_dl_perception.evaluation.extraction.recognition import image_files
from jsk_dl_perception.evaluation.extraction.similarity import Thumbnail
from jsk_dl_perception.evaluation.prelabels import PrelabelWriter
from jsk_dl_perception.files import read_text, walk
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import Source, read_frames
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop
from jsk_dl_perception.writing import (
    append_line,
    naming_write_errors,
    refuse_existing,
    remove_leftovers,
    write_atomically,
)

_IMAGE_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}
# A kill costs at most so many seconds of the model's work.
_SAVE_SECONDS = 30
_MAX_PREFIX_LENGTH = 40


class ExtractionFolder:
    """A locked folder with its manifest. Nothing is written to a new one before its first image.

    However the `with` block ends, the images that were written have their labels. Raises InputError.
    """

    def __init__(self, path: Path, manifest: Manifest, writer: PrelabelWriter | None) -> None:
        self._path = path
        self._manifest = manifest
        self._writer = writer
        self._image_folder = path / (writer or PrelabelWriter).IMAGE_FOLDER
        self._lock = threading.RLock()
        self._saved_at = time.monotonic()
        self._recording: Recording | None = None
        self._identities: set[tuple[str, int | str]] = set()
        self._by_name: dict[str, list[ExtractedImage]] = {}
        #: The records that wait for the first image.
        self._waiting: list[dict[str, Any]] = []
        #: The stems of the images that could not be written.
        self._failed: list[str] = []

        if not manifest.class_lists:
            self._queue({"format_version": FORMAT_VERSION, "format": manifest.label_format})
        labelled = writer.labelled_stems() if writer else None
        self._recover(labelled)
        present = self._adopt(labelled or set())
        # Some file systems do not tell letter cases apart.
        self._taken = {stem.casefold() for stem in (*manifest.images, *present)}
        self._class_list = self._index_of_classes(list(writer.classes.spellings.values()) if writer else [])

    def __enter__(self) -> "ExtractionFolder":
        CLEANUP_CALLBACKS.add(self._save)
        return self

    def __exit__(self, *_: object) -> None:
        with defer_stop():
            CLEANUP_CALLBACKS.discard(self._save)
            self._save()

    @property
    def image_paths(self) -> list[Path]:
        """The images that it has now."""
        return image_files(self._image_folder)

    def has(self, named: NamedFrame, compare_pixels: bool = True) -> bool:
        """Return whether a frame is in the folder, or was until somebody deleted it. It must be asked of every frame.

        `compare_pixels` also finds it if it came from a copy of its recording in another format.
        """
        if named.recording is not self._recording:
            self._begin(named)
        namesakes = self._by_name.get(named.stem.name, [])
        if (named.stream or named.stem.name in self._by_name) and named.identity in self._identities:
            return True
        for image in namesakes:
            # It was deleted before the folder had a manifest, so its name is all that is known.
            if not image.pixels:
                return True
            if not image.source and self._shows(image, named):
                traced = self._describe(named, image.image)
                self._queue(_as_record(replace(traced, class_list=image.class_list, pixels=image.pixels)))
                namesakes.remove(image)
                self._identities.add(named.identity)
                return True
        return compare_pixels and any(image.pixels == named.digest for image in namesakes)

    def add(self, named: NamedFrame, frame: Frame, found: Detections, reasons: Sequence[str] = ()) -> str:
        """Write a frame with its labels, and return its path below the folder of images."""
        image_format, data = named.recorded.as_file(frame)
        name = f"{self._free_stem(named)}{_IMAGE_SUFFIXES[image_format]}"
        image = replace(self._describe(named, name), reasons=reasons)
        path = self._image_folder / name
        with defer_stop(), self._lock:
            refuse_existing(path)
            self._append(_as_record(image))
            self._taken.add(image.stem.casefold())
            self._failed.append(image.stem)
            write_atomically(path, data)
            try:
                if self._writer:
                    self._writer.add(name, frame.size, found, named.origin)
            except InputError:
                # Without its labels, an image would pass for an empty scene.
                path.unlink()
                raise
            self._failed.pop()
            if time.monotonic() - self._saved_at > _SAVE_SECONDS:
                self._save()
        return name

    def _shows(self, image: ExtractedImage, named: NamedFrame) -> bool:
        """Return whether an image of unknown origin is the frame of its name, which another decoder may have given."""
        if image.pixels == named.digest:
            return True
        frame = read_image(self._image_folder / image.image)
        return bool(frame and named.decoded and Thumbnail(frame).is_like(Thumbnail(named.decoded)))

    def _save(self) -> None:
        """Write the labels that are left, and note that. Any thread may call it."""
        with self._lock:
            if self._writer:
                self._writer.close()
            # On a full disk this is left to the next run.
            with suppress(InputError):
                if self._manifest.unsaved:
                    self._append({"saved": True} | ({"except": self._failed} if self._failed else {}))
                elif self._manifest.images:
                    self._write_waiting()
            self._saved_at = time.monotonic()

    def _recover(self, labelled: set[str] | None) -> None:
        """Remove what a kill has left half done, so that those frames are taken again."""
        for folder, _, _ in walk(self._path):
            remove_leftovers(folder)
        manifest = self._manifest
        if manifest.is_cut_off:
            path = self._path / MANIFEST_NAME
            write_atomically(path, "".join(read_text(path, path.stat().st_size).splitlines(True)[:-1]).encode())
        if not manifest.unsaved:
            return
        undone = []
        for stem in manifest.unsaved:
            path = self._image_folder / manifest.images[stem].image
            if not (path.exists() if labelled is None else stem in labelled):
                with naming_write_errors(path):
                    path.unlink(missing_ok=True)
                undone.append(stem)
        self._append({"saved": True, "except": undone})

    def _adopt(self, labelled: set[str]) -> set[str]:
        """List what the manifest lacks: an earlier release's images, or a person's own. Return all that is there."""
        names = {file.relative_to(self._image_folder).as_posix(): file for file in self.image_paths}
        found = [ExtractedImage(name, PurePosixPath(name).stem) for name in names]
        # An image whose labels are all that is left has been deleted.
        deleted = labelled - {image.stem for image in found}
        found += [ExtractedImage(f"{stem}.png", PurePosixPath(stem).name) for stem in sorted(deleted)]
        for image in [each for each in found if not self._is_listed(each.image)]:
            class_list = self._index_of_classes(self._writer.classes.earlier if self._writer else [])
            pixels = _digest_of_file(names[image.image]) if image.image in names else ""
            self._queue(_as_record(replace(image, pixels=pixels, class_list=class_list)))
        return {image.stem for image in found}

    def _is_listed(self, name: str) -> bool:
        """Return whether the manifest has an image, which may since have been moved into a subfolder."""
        listed = self._manifest.find(name)
        if listed is None:
            return False
        return listed.stem == without_suffix(name) or not (self._image_folder / listed.image).exists()

    def _begin(self, named: NamedFrame) -> None:
        """Note a recording as read, and index the images that were there before it."""
        self._recording = named.recording
        images = self._manifest.images.values()
        self._identities = {(image.source, image.frame) for image in images}
        self._by_name = {}
        for image in images:
            self._by_name.setdefault(image.name, []).append(image)
        sources = {named.stream} if named.stream else {str(each.path.parent) for each in named.recording.images}
        if not sources <= self._manifest.sources:
            self._queue({"recording": str(named.recording.path), "sources": sorted(sources)})

    def _describe(self, named: NamedFrame, image: str) -> ExtractedImage:
        source, frame = named.identity
        recording = str(named.recording.path)
        return ExtractedImage(image, named.stem.name, named.digest, self._class_list, recording, source, frame)

    def _free_stem(self, named: NamedFrame) -> PurePosixPath:
        """Return a frame's own name, or if another has that, one that starts with its recording's."""
        stem = named.stem
        place = f"{named.recording.path.parent.name}_{named.recording.name}"
        prefix = re.sub(r"\W+", "_", place).strip("_")[-_MAX_PREFIX_LENGTH:]
        for attempt in count(1):
            if str(stem).casefold() not in self._taken:
                break
            stem = stem.with_name(f"{prefix}{f'_{attempt}' if attempt > 1 else ''}-{named.stem.name}")
        return stem

    def _index_of_classes(self, names: list[str]) -> int:
        if names not in self._manifest.class_lists:
            self._queue({"classes": names})
        return self._manifest.class_lists.index(names)

    def _queue(self, record: dict[str, Any]) -> None:
        self._manifest.apply(record)
        self._waiting.append(record)

    def _write_waiting(self) -> None:
        if self._waiting:
            append_line(self._path / MANIFEST_NAME, "\n".join(map(json.dumps, self._waiting)))
            self._waiting = []

    def _append(self, record: dict[str, Any]) -> None:
        self._write_waiting()
        append_line(self._path / MANIFEST_NAME, json.dumps(record))
        self._manifest.apply(record)


def _as_record(image: ExtractedImage) -> dict[str, Any]:
    return {key: value for key, value in asdict(image).items() if value not in ("", ())}


def read_image(path: Path) -> Frame | None:
    """Return the pixels of one of the folder's images, or None if they cannot be read."""
    with suppress(InputError):
        return Frame(next(read_frames(Source(path, path))).pixels, "bgr8")
    return None


def _digest_of_file(path: Path) -> str:
    frame = read_image(path)
    return pixel_digest(frame) if frame else ""
