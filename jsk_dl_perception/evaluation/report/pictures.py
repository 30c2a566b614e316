"""The example frames of a report: choosing them, reading their pixels, and placing their captions."""

import base64
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.comparison import Comparison
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.report.overlays import Overlay, Style, detection_overlays, object_overlays
from jsk_dl_perception.evaluation.scoring.matching import Matches
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.progress import with_progress

_LOG = logging.getLogger(__name__)
_PICTURES_PER_GALLERY = 6
# Two pictures of one stream lie at least its length over this number apart, since neighbouring frames look alike.
_STREAM_PARTS = 5 * _PICTURES_PER_GALLERY
_MAX_JPEG_SIDE = 720
_JPEG_QUALITY = 80
# The page shows every frame in a field of this aspect ratio, whose width is so many times the font size.
_FIELD_ASPECT = 4 / 3
_FIELD_WIDTH_IN_FONT_SIZES = 40
# A letter's width over its height, in a wide bold font.
_LETTER_ASPECT = 0.66


class Caption(NamedTuple):
    """Where an overlay's caption stands: the start of its baseline, and its width."""

    overlay: Overlay
    x: float
    y: float
    width: float


@dataclass
class Picture:
    """One frame of a run, with what to draw over it."""

    run: Run
    index: int
    #: The last lies on top.
    overlays: list[Overlay] = field(default_factory=list)
    #: In base64, once `load_pixels` has run. It stays empty if the frame cannot be read again.
    jpeg: str = ""

    @property
    def title(self) -> str:
        """Which frame it is."""
        return self.run.title(self.index)

    @property
    def size(self) -> tuple[int, int]:
        """The frame's width and height."""
        return self.run.frame_size(self.index)

    @property
    def font_size(self) -> float:
        """The height of a caption, in the frame's pixels."""
        width, height = self.size
        return max(width, height * _FIELD_ASPECT) / _FIELD_WIDTH_IN_FONT_SIZES

    def captions(self) -> list[Caption]:
        """Place the captions. Those on top choose first, and a caption that finds no free place is left out."""
        placed: list[Caption] = []
        for overlay in reversed(self.overlays):
            caption = self._place_caption(overlay, placed) if overlay.caption else None
            if caption:
                placed.append(caption)
        return placed

    def _place_caption(self, overlay: Overlay, placed: Sequence[Caption]) -> Caption | None:
        frame_width, frame_height = self.size
        font_size = self.font_size
        left, top, _, bottom = overlay.box
        width = _LETTER_ASPECT * font_size * len(overlay.caption)
        x = max(0, min(left, frame_width - width)) + font_size / 4
        taken = [other.y for other in placed if other.x < x + width and x < other.x + other.width]
        above_box = top - font_size / 3
        first_line_inside = top + font_size
        last_line_inside = bottom - font_size / 3
        second_line_inside = top + 2.2 * font_size
        for y in (above_box, first_line_inside, last_line_inside, second_line_inside):
            if font_size <= y <= frame_height and all(abs(y - other) > font_size for other in taken):
                return Caption(overlay, x, y, width)
        return None


def false_negative_pictures(matches: Matches) -> list[Picture]:
    """Return the frames with the largest objects that were not found."""
    return _worst_frames(matches, matches.frame_stats["largest_false_negative"], on_top=Style.FALSE_NEGATIVE)


def false_positive_pictures(matches: Matches) -> list[Picture]:
    """Return the frames with the highest scores that match no object."""
    return _worst_frames(matches, matches.frame_stats["top_false_positive_score"], on_top=Style.FALSE_POSITIVE)


def _worst_frames(matches: Matches, severity: Array, on_top: Style) -> list[Picture]:
    matcher = matches.matcher
    worst_first = matches.frames[np.argsort(-severity, kind="stable")[: np.count_nonzero(severity)]]
    pictures = []
    for position in _choose_frames(matcher.ground_truth.frames[worst_first], matcher.runs):
        number = worst_first[position]
        run_index, frame_index = matcher.ground_truth.frames[number].tolist()
        frame = matcher.match(number)
        ignored = frame.objects[frame.objects["kind"] != NORMAL]
        missed = frame.objects[frame.false_negatives]
        missed_captions = [f"missed {matcher.classes.names[class_id]}" for class_id in missed["class_id"]]
        run = matcher.runs[run_index]
        names = run.shapes.keypoint_names
        overlays = [
            *object_overlays(ignored, Style.NEUTRAL, matcher.measure),
            *detection_overlays(frame.detections[frame.true_positives], Style.TRUE_POSITIVE, names),
            *object_overlays(missed, Style.FALSE_NEGATIVE, matcher.measure, missed_captions),
            *detection_overlays(
                frame.detections[frame.false_positives], Style.FALSE_POSITIVE, names, caption_prefix=""
            ),
        ]
        # The kind of mistake that the picture is there for comes last, and so lies on top.
        overlays.sort(key=lambda overlay: overlay.style is on_top)
        pictures.append(Picture(run, frame_index, overlays))
    return pictures


def disagreement_pictures(comparison: Comparison) -> list[Picture]:
    """Return the frames on which A and B disagree most."""
    runs = comparison.a.source.runs
    frames = ((each.run_index, each.frame_index) for each in comparison.disagreements)
    pictures = []
    for position in _choose_frames(frames, runs):
        frame = comparison.disagreements[position]
        run_a = runs[frame.run_index]
        run_b = comparison.b.source.runs[frame.run_index]
        found_a = run_a.detections_in(frame.frame_index)
        found_b = run_b.detections_in(frame.frame_index)
        overlays = [
            *detection_overlays(found_a[frame.in_both], Style.NEUTRAL, run_a.shapes.keypoint_names),
            *detection_overlays(found_a[frame.only_a], Style.A, run_a.shapes.keypoint_names, caption_prefix="A: "),
            *detection_overlays(found_b[frame.only_b], Style.B, run_b.shapes.keypoint_names, caption_prefix="B: "),
        ]
        pictures.append(Picture(run_a, frame.frame_index, overlays))
    return pictures


def _choose_frames(frames: Iterable[tuple[int, int]], runs: Sequence[Run]) -> list[int]:
    """Return the positions of the first few frames that have pixels and are no neighbours in a stream.

    Each frame is given as the index of its run, and its index there.
    """
    positions = []
    chosen_in_run = defaultdict[int, list[int]](list)
    for position, (run_index, index) in enumerate(frames):
        run = runs[run_index]
        min_gap = 0 if run.recording.kind == "images" else len(run.frames) // _STREAM_PARTS
        is_apart = all(abs(other - index) > min_gap for other in chosen_in_run[run_index])
        if is_apart and run.frames["size"][index].all():
            positions.append(position)
            chosen_in_run[run_index].append(index)
        if len(positions) == _PICTURES_PER_GALLERY:
            break
    return positions


def load_pixels(pictures: Iterable[Picture]) -> None:
    """Read each recording once more, and set the pictures' `jpeg`. A failure is only logged."""
    by_run = defaultdict[int, list[Picture]](list)
    for picture in pictures:
        by_run[id(picture.run)].append(picture)
    for wanted in by_run.values():
        run = wanted[0].run
        frame_count = max(picture.index for picture in wanted) + 1
        with suppress(InputError), open_playback(run.recording, run.topic) as playback:
            frames = with_progress(islice(playback.frames(), frame_count), "pictures", frame_count)
            for index, recorded in enumerate(frames):
                for picture in wanted:
                    if picture.index == index:
                        picture.jpeg = _encode_jpeg(recorded)
        if not all(picture.jpeg for picture in wanted):
            _LOG.warning("%s cannot be read again, so some of the report's pictures are blank", run.recording.path)


def _encode_jpeg(recorded: RecordedFrame) -> str:
    frame = recorded.decode()
    scale = min(1, _MAX_JPEG_SIDE / max(frame.size))
    size = [max(1, round(side * scale)) for side in frame.size]
    small = cv2.resize(to_colour(frame, "bgr"), size, interpolation=cv2.INTER_AREA)
    _, data = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return base64.b64encode(data.tobytes()).decode()
