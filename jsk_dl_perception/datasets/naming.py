"""The names under which a frame is saved as an image, and by which label files are joined back to it."""

import re
from collections import Counter
from pathlib import PurePosixPath

from jsk_dl_perception.datasets.labels.annotations import format_stamp
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

_SUFFIXES = (*IMAGE_SUFFIXES, ".xml", ".txt")


def split(path: str) -> tuple[tuple[str, ...], str, str]:
    """A file's folders, stem and suffix. Windows' paths are taken too, and a dot need not start a suffix."""
    file = PurePosixPath(path.replace("\\", "/"))
    known = file.suffix.lower() in _SUFFIXES
    return file.parts[:-1], file.stem if known else file.name, file.suffix.lower() * known


class FrameNamer:
    """Takes a recording's frames in order."""

    def __init__(self, recording: Recording, topic: str | None) -> None:
        self._recording = recording
        self._seen = Counter[int]()
        self._start = re.sub(r"\W+", "_", topic or recording.name).strip("_")[-80:] or "frame"

    def names(self, index: int, stamp: int, tag: str) -> list[str]:
        """The frame's own name, without a suffix, and then those that other tools give it."""
        if self._recording.kind == "images":
            return [tag]
        if self._recording.kind == "video":
            return [f"{self._start}_{index:06d}", f"frame_{index:06d}"]
        repeats = self._seen[stamp]
        self._seen[stamp] += 1
        own = f"{self._start}_{format_stamp(stamp).replace('.', '_')}" + f"_{repeats}" * bool(repeats)
        return [own, format_stamp(stamp), str(stamp), *[tag] * tag.lower().endswith(IMAGE_SUFFIXES)]
