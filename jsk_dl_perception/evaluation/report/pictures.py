"""Frames for a report, with the boxes that the page draws over them."""

import base64
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import cv2

from jsk_dl_perception.datasets.labels.annotations import Table
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.progress import with_progress

_LOG = logging.getLogger(__name__)
_LONGEST_SIDE = 720
_QUALITY = 80
# A letter's width over its height, in a wide bold font.
_WIDE = 0.66
MOST = 6


@dataclass(frozen=True)
class Box:
    """`kind` is its class in the style sheet."""

    corners: list[float]
    kind: str
    caption: str


@dataclass
class Picture:
    """`jpeg` is in base64, and stays empty if the frame cannot be read again."""

    run: Run
    index: int
    boxes: list[Box] = field(default_factory=list)
    jpeg: str = ""

    @property
    def title(self) -> str:
        """Which frame it is."""
        return self.run.title(self.index)

    @property
    def size(self) -> list[int]:
        """The frame's width and height."""
        return list(map(int, self.run.frames["size"][self.index]))

    @property
    def letter(self) -> float:
        """The height of a caption, in the frame's pixels. The page shows every frame in a field of 4 by 3."""
        return max(self.size[0], self.size[1] * 4 / 3) / 40

    def captions(self) -> list[tuple[Box, float, float]]:
        """Where each starts. The boxes on top choose first, and a caption that finds no free place is left out."""
        width, height = self.size
        letter = self.letter
        placed: list[tuple[Box, float, float]] = []
        for box in (box for box in reversed(self.boxes) if box.caption):
            left, top, _, bottom = box.corners
            length = _WIDE * letter * len(box.caption)
            x = max(0, min(left, width - length)) + letter / 4
            taken = [y for its, at, y in placed if at < x + length and x < at + _WIDE * letter * len(its.caption)]
            places = (top - letter / 3, top + letter, bottom - letter / 3, top + 2.2 * letter)
            free = (y for y in places if letter <= y <= height and all(abs(y - other) > letter for other in taken))
            placed += [(box, x, y) for y in islice(free, 1)]
        return placed

    def add(self, rows: Table, names: Sequence[str], kind: str, caption: str) -> None:
        """Draw these boxes. `caption` may use {name} and {score}."""
        for row in rows[::-1]:
            text = caption.format(name=names[row["name"]], score=f"{row['score']:.2f}")
            self.boxes.append(Box(row["box"].tolist(), kind, text))


def spread(frames: Iterable[tuple[int, int]], runs: Sequence[Run]) -> list[int]:
    """The places of the first few frames, each a run's and a frame's index, but not neighbours in a stream."""
    chosen: dict[int, tuple[int, int]] = {}
    for place, (run, index) in enumerate(frames):
        apart = 0 if runs[run].recording.kind == "images" else len(runs[run].frames) // (5 * MOST)
        is_new = all(other != run or abs(its - index) > apart for other, its in chosen.values())
        if is_new and runs[run].frames["size"][index].all():
            chosen[place] = run, index
        if len(chosen) == MOST:
            break
    return list(chosen)


def develop(pictures: Iterable[Picture]) -> None:
    """Read the recordings again for the pictures' pixels."""
    wanted = defaultdict[int, list[Picture]](list)
    runs = {}
    for picture in pictures:
        wanted[id(picture.run)].append(picture)
        runs[id(picture.run)] = picture.run
    for key, run in runs.items():
        count = max(picture.index for picture in wanted[key]) + 1
        with suppress(InputError), open_playback(run.recording, run.topic) as playback:
            for index, shot in enumerate(with_progress(islice(playback.shots(), count), "pictures", count)):
                for picture in (each for each in wanted[key] if each.index == index):
                    picture.jpeg = _jpeg(shot)
        if not all(picture.jpeg for picture in wanted[key]):
            _LOG.warning("%s cannot be read again, so some of the report's pictures are blank", run.recording.path)


def _jpeg(shot: RecordedFrame) -> str:
    frame = shot.frame()
    scale = min(1, _LONGEST_SIDE / max(frame.size))
    size = [max(1, round(side * scale)) for side in frame.size]
    small = cv2.resize(to_colour(frame, "bgr"), size, interpolation=cv2.INTER_AREA)
    return base64.b64encode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()).decode()
