"""Write a recording's frames as image files, with a model's detections as pre-labels for a person to correct."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from jsk_dl_perception.datasets.labels.annotations import format_stamp
from jsk_dl_perception.datasets.playback import Playback, RecordedFrame
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.evaluation.prelabels import CocoPrelabelWriter, PrelabelWriter, VocPrelabelWriter
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.settings import PixelRange
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop
from jsk_dl_perception.writing import write_atomically

_LOG = logging.getLogger(__name__)
_IMAGE_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}


@dataclass
class ExtractionCounts:
    """How many images and boxes were written, and how many frames could not be read."""

    images: int = 0
    boxes: int = 0
    skipped: int = 0


def extract(
    playback: Playback,
    folder: Path,
    detector: FixedBackendDetector | None,
    label_format: str,
    every: int,
    pixel_range: PixelRange,
) -> ExtractionCounts:
    """Write every Nth frame, with `coco` or `voc` pre-labels if there is a detector.

    However it ends, the images that were written have their labels. Raises InputError if two would share a name.
    """
    writer_class = VocPrelabelWriter if label_format == "voc" else CocoPrelabelWriter
    image_folder = folder / writer_class.IMAGE_FOLDER
    if detector is None:
        return _write_frames(playback, image_folder, every, pixel_range)
    writer = writer_class(folder, detector.info)
    CLEANUP_CALLBACKS.add(writer.close)
    try:
        return _write_frames(playback, image_folder, every, pixel_range, detector, writer)
    finally:
        with defer_stop():
            CLEANUP_CALLBACKS.discard(writer.close)
            writer.close()


def _write_frames(
    playback: Playback,
    folder: Path,
    every: int,
    pixel_range: PixelRange,
    detector: FixedBackendDetector | None = None,
    writer: PrelabelWriter | None = None,
) -> ExtractionCounts:
    topic = playback.topic.name if playback.topic else None
    counts = ExtractionCounts()
    stems = set[PurePosixPath]()
    for index, stem, recorded in _named_frames(playback, topic, every):
        try:
            frame = recorded.decode(pixel_range)
        except InputError as error:
            _LOG.warning("frame %d is skipped: %s", index, error)
            counts.skipped += 1
            continue
        if stem in stems:
            raise InputError(f"two images are named {stem}, so their labels could not be told apart; rename one")
        stems.add(stem)
        image_format, data = recorded.as_file(frame)
        image_name = f"{stem}{_IMAGE_SUFFIXES[image_format]}"
        found = detector.detect(frame) if detector else Detections.empty()
        origin = {"topic": topic, "stamp": format_stamp(recorded.stamp), "frame_id": recorded.tag} if topic else {}
        with defer_stop():
            write_atomically(folder / image_name, data)
            try:
                if writer:
                    writer.add(image_name, frame.size, found, origin)
            except InputError:
                # Without its labels, an image would pass for an empty scene.
                (folder / image_name).unlink()
                raise
        counts.images += 1
        counts.boxes += len(found)
    return counts


def _named_frames(
    playback: Playback, topic: str | None, every: int
) -> Iterator[tuple[int, PurePosixPath, RecordedFrame]]:
    """Yield every Nth frame, after its index and its file's name without a suffix."""
    namer = FrameNamer(playback.recording, topic)
    for index, recorded in enumerate(with_progress(playback.frames(), playback.recording.path.name, playback.length)):
        # The namer must see every frame, since it numbers those that share a stamp.
        name = namer.names(index, recorded.stamp, recorded.tag)[0]
        if index % every == 0:
            yield index, PurePosixPath(name).with_suffix(""), recorded
