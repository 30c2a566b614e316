"""What the writers of all formats share: their interface, the folder's classes, and the mark."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from jsk_dl_perception.datasets.labels.annotations import MODEL_LABELLED
from jsk_dl_perception.datasets.labels.classes import make_finder
from jsk_dl_perception.datasets.labels.formats.parsing import files_by_suffix
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.files import read_text
from jsk_dl_perception.writing import refuse_existing, write_atomically


class ClassList:
    """A folder's classes, followed by those that only a detector has. So every class keeps its index."""

    def __init__(self, earlier: Sequence[str], detected: Sequence[str]) -> None:
        self.earlier = list(earlier)
        find = make_finder(earlier)
        #: Each of the detector's classes, as the folder spells it.
        self.spellings: dict[str, str] = {}
        for name in detected:
            found = find(name)
            # A model of letters has both `a` and `A`.
            self.spellings[name] = name if found is None or found in detected else found
        self.added = [name for name in dict.fromkeys(self.spellings.values()) if name not in earlier]
        self.names = [*earlier, *self.added]

    def index(self, label: str) -> int:
        """Return the index in `names` of one of the detector's classes."""
        return self.names.index(self.spellings[label])


class PrelabelWriter(ABC):
    """Writes pre-labels in one format. Raises InputError if they cannot be added to those that the folder has."""

    IMAGE_FOLDER = "images"

    def __init__(self, folder: Path, detector: DetectorInfo) -> None:
        self._folder = folder
        identity = detector.identity
        model = PurePosixPath(detector.model).name
        #: The sentence that marks labels as model-labelled.
        self.description = (
            f"{MODEL_LABELLED} by {model} (sha256 {identity.sha256}) above score {identity.score_thresh:g}"
        )
        self.classes = ClassList(self._read_classes(), detector.reported_classes)

    @abstractmethod
    def _read_classes(self) -> list[str]:
        """Return the classes that the folder has, in their order."""

    @abstractmethod
    def labelled_stems(self) -> set[str]:
        """Return the images that have labels, as paths below the folder of images without a suffix."""

    @abstractmethod
    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image. `origin` says which frame of a bag it is."""

    @abstractmethod
    def close(self) -> None:
        """Write what is left. More may be added afterwards."""


class FilePerImageWriter(PrelabelWriter):
    """Writes a label file for each image, and with the first of them the classes. No label file is ever replaced."""

    LABEL_FOLDER: str
    LABEL_SUFFIX: str
    _has_written_classes = False

    def labelled_stems(self) -> set[str]:
        """Return the images that have labels, as paths below the folder of images without a suffix."""
        folder = self._folder / self.LABEL_FOLDER
        files = files_by_suffix(folder, [self.LABEL_SUFFIX])[self.LABEL_SUFFIX] if folder.is_dir() else []
        return {file.relative_to(folder).with_suffix("").as_posix() for file in files if self._is_label_file(file)}

    def add(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> None:
        """Label an image."""
        if not self._has_written_classes:
            self._write_classes()
            self._has_written_classes = True
        path = (self._folder / self.LABEL_FOLDER / image_name).with_suffix(self.LABEL_SUFFIX)
        refuse_existing(path)
        write_atomically(path, self._format(image_name, size, found, origin).encode(errors="replace"))

    def close(self) -> None:
        """Do nothing, since every file has been written."""

    def _is_label_file(self, file: Path) -> bool:
        return True

    @abstractmethod
    def _write_classes(self) -> None:
        """Add the new classes to the file that lists them."""

    @abstractmethod
    def _format(self, image_name: str, size: tuple[int, int], found: Detections, origin: Mapping[str, str]) -> str:
        """Return the text of an image's label file."""


def append_names(path: Path, names: Sequence[str]) -> None:
    """Add names to a file that has one on each line, or create it."""
    if names:
        earlier = read_text(path).rstrip() if os.path.exists(path) else ""
        lines = [earlier, *names] if earlier else names
        write_atomically(path, "".join(f"{line}\n" for line in lines).encode(errors="replace"))
