"""`jsk-dl detect --track`: which frames belong together, when each was taken, and the MOT file."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import BinaryIO

from jsk_dl_perception.cli.common.flags import add_flags
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, naming_write_errors
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import Source, SourceFrame
from jsk_dl_perception.processor import TimedFrame
from jsk_dl_perception.settings import TRACKING, Setting, TrackingSettings, flag_name

_RATE = Setting(
    "frame_rate", "float", None, "Frames a second. Unset: a video's own, and 30 for images.", limits=(0.001, 1000)
)
_IMAGES_A_SECOND = 30.0


def add_tracking_flags(parser: argparse.ArgumentParser) -> None:
    """Describe the flags."""
    group = parser.add_argument_group("tracking", "Each video is a sequence, and so are the images of one folder.")
    add_flags(group, [*TRACKING.values(), _RATE])
    group.add_argument("--mot", metavar="FILE", help="Write the tracks of one sequence in MOTChallenge's format.")


class Tracks:
    """One tracker for all the sources. It starts afresh with each sequence."""

    def __init__(self, frame_rate: float | None, mot: str | None, sources: Sequence[Source]) -> None:
        self._frame_rate = frame_rate
        self._path = expand_path(mot) if mot else None
        self._file: BinaryIO | None = None
        runs = groupby(enumerate(sources), lambda entry: entry[1].path.parent if entry[1].is_image else entry[0])
        # For each source, its sequence and its place there.
        self._places = [(sequence, place) for sequence, (_, run) in enumerate(runs) for place, _ in enumerate(run)]
        if mot == "-":
            raise InputError("--mot needs a file; --json - gives the tracks on standard output")
        if mot and (last := self._places[-1][0]):
            raise InputError(f"--mot holds one video or the images of one folder, but the inputs are {last + 1} such")

    @classmethod
    def of(cls, options: argparse.Namespace, sources: Sequence[Source]) -> "Tracks | None":
        """What the flags ask for, or None."""
        flags = [*TRACKING.values(), _RATE]
        if options.track:
            TrackingSettings.parse(vars(options))
            return cls(_RATE.parse(options.frame_rate), options.mot, sources)
        for name in ("mot", *(each.name for each in flags)):
            if getattr(options, name):
                raise InputError(f"{flag_name(name)} needs --track")
        return None

    @contextmanager
    def mot_file(self) -> Iterator[None]:
        """Keep the MOT file open, if there is one."""
        if self._path:
            with naming_write_errors(self._path):
                self._file = self._path.open("wb", buffering=0)
        try:
            yield
        finally:
            if self._file:
                self._file.close()

    def timed(self, position: int, picture: SourceFrame) -> TimedFrame:
        """A frame of the source at this position, with its time and its sequence."""
        sequence, place = self._places[position]
        rate = self._frame_rate
        index = place + picture.index
        seconds = index / (rate or picture.rate or _IMAGES_A_SECOND)
        if picture.source.is_camera and not rate:
            # It drops the frames that are not read in time.
            seconds = picture.read_at
        return TimedFrame(Frame(picture.pixels, "bgr8"), seconds, sequence)

    def write(self, position: int, picture: SourceFrame, found: Detections) -> None:
        """Add a frame's tracks to the MOT file, if there is one."""
        index = self._places[position][1] + picture.index
        if self._path and self._file:
            data = _mot_rows(index, found).encode()
            with naming_write_errors(self._path):
                while data:
                    data = data[self._file.write(data) :]


def _mot_rows(index: int, found: Detections) -> str:
    """Frames and pixels count from 1."""
    rows = zip(found.track_id_list(), found.boxes.tolist(), found.scores.tolist(), strict=True)
    return "".join(
        f"{index + 1},{track},{left + 1:.2f},{top + 1:.2f},{right - left:.2f},{bottom - top:.2f},{score:.5f},-1,-1,-1\n"
        for track, (left, top, right, bottom), score in rows
        if track
    )
