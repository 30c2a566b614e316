"""The frames of the recordings that `extract` reads, each with its name and with what identifies it."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import format_stamp
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.datasets.recordings import FrameNamer, Recording, fingerprint
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame, to_colour
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.settings import PixelRange

_LOG = logging.getLogger(__name__)


@dataclass
class NamedFrame:
    """A frame that is decoded when its pixels are first asked for."""

    recording: Recording
    topic: str | None
    index: int
    #: Its file's path below the folder of images, without a suffix.
    stem: PurePosixPath
    recorded: RecordedFrame
    #: The fingerprint of its bag's topic or its video. It is empty for an image file.
    stream: str
    pixel_range: PixelRange

    @cached_property
    def identity(self) -> tuple[str, int | str]:
        """Its `source` and `frame` in a manifest."""
        if self.stream:
            return self.stream, self.index
        return fingerprint([self.recording.images[self.index].path]), self.recorded.tag

    @property
    def origin(self) -> dict[str, str]:
        """Which message of a bag it is, for its labels."""
        if not self.topic:
            return {}
        return {"topic": self.topic, "stamp": format_stamp(self.recorded.stamp), "frame_id": self.recorded.tag}

    @cached_property
    def decoded(self) -> Frame | None:
        """Its pixels, or None if they cannot be read, which is logged."""
        try:
            return self.recorded.decode(self.pixel_range)
        except InputError as error:
            _LOG.warning("%s: frame %d is skipped: %s", self.recording.path.name, self.index, error)
            return None

    @cached_property
    def digest(self) -> str:
        """The digest of its pixels, which is empty if they cannot be read."""
        return pixel_digest(self.decoded) if self.decoded else ""


def pixel_digest(frame: Frame) -> str:
    """Return a digest that a frame shares with the image file that is made of it."""
    return hashlib.sha256(np.ascontiguousarray(to_colour(frame, "bgr")).data).hexdigest()[:16]


class FrameReader:
    """Reads recordings one after another. One that cannot be read does not stop the others."""

    def __init__(self, recordings: Sequence[Recording], topic: str | None, pixel_range: PixelRange) -> None:
        self.recordings = recordings
        self._topic = topic
        self._pixel_range = pixel_range
        self.failures: dict[Recording, InputError] = {}
        #: What is missing from the recordings that were read to their end.
        self.losses: dict[Recording, list[str]] = {}

    def frames(self, recording: Recording) -> Iterator[NamedFrame]:
        """Yield every frame of a recording. An error ends it, and is added to `failures`."""
        try:
            yield from self._frames_of(recording)
        except InputError as error:
            self.failures[recording] = error

    def _frames_of(self, recording: Recording) -> Iterator[NamedFrame]:
        with open_playback(recording, self._topic) as playback:
            topic = playback.topic.name if playback.topic else None
            stream = "" if recording.kind == "images" else fingerprint(recording.frame_files, topic)
            namer = FrameNamer(recording, topic)
            for index, recorded in enumerate(with_progress(playback.frames(), recording.path.name, playback.length)):
                stem = PurePosixPath(namer.names(index, recorded.stamp, recorded.tag)[0]).with_suffix("")
                yield NamedFrame(recording, topic, index, stem, recorded, stream, self._pixel_range)
            self.losses[recording] = playback.losses
