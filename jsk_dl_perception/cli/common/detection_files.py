"""The forms in which `jsk-dl detect` saves detections: JSON, annotated copies, and MOTChallenge's rows."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import IMAGE_SUFFIXES, Source, SourceFrame, save_image
from jsk_dl_perception.images.video_writer import VIDEO_CODECS, VideoWriter
from jsk_dl_perception.writing import naming_write_errors, open_in_place, write_all

# The frame rate of a video that is made of still images.
_SLIDE_SHOW_RATE = 1.0
# The decimals of a figure in pixels, and of a score or an angle.
_PIXEL_DECIMALS = 2
_FINE_DECIMALS = 5


def detections_as_json(found: Detections) -> list[dict[str, object]]:
    """Return an entry for each detection. A track, a mask, keypoints or an angle has a key only if it exists."""
    track_ids = found.track_id_list()
    entries = []
    for index, label in enumerate(found.labels):
        entry: dict[str, object] = {
            "label": label,
            "class_id": int(found.class_ids[index]),
            "score": round(float(found.scores[index]), _FINE_DECIMALS),
            "box": [round(edge, _PIXEL_DECIMALS) for edge in found.boxes[index].tolist()],
        }
        if found.track_ids is not None:
            entry["track_id"] = track_ids[index]
        if found.oriented_boxes is not None:
            *centre_and_size, angle = found.oriented_boxes[index].tolist()
            rounded = [round(value, _PIXEL_DECIMALS) for value in centre_and_size]
            entry["oriented_box"] = [*rounded, round(angle, _FINE_DECIMALS)]
        if found.keypoints is not None:
            entry["keypoints"] = _flat_keypoints(found.keypoints[index])
        if found.packed_masks is not None:
            entry["segmentation"] = found.packed_masks.rle(index)
        entries.append(entry)
    return entries


def _flat_keypoints(keypoints: NDArray[np.float32]) -> list[float]:
    """Return x, y, score, x, y, ... JSON has no NaN, so a keypoint that is not finite is 0, 0, 0, as in COCO."""
    finite = np.where(np.isfinite(keypoints).all(axis=1, keepdims=True), keypoints, 0)
    values = []
    for x, y, score in finite.tolist():
        values += [round(x, _PIXEL_DECIMALS), round(y, _PIXEL_DECIMALS), round(score, _FINE_DECIMALS)]
    return values


class AnnotatedWriter:
    """Draws detections on their frames, and writes those as images or videos.

    `output` is a video for all frames, an image for one image, or else a folder with a file for each source. Nothing
    is written before the first frame. Raises InputError if the sources do not fit into one image.
    """

    def __init__(self, output: Path, sources: Sequence[Source]) -> None:
        #: The file that each source is written to.
        self.targets = _choose_targets(output, sources)
        self._video: VideoWriter | None = None
        self._video_path: Path | None = None

    def write(self, source_frame: SourceFrame, found: Detections, keypoint_names: Sequence[str] | None) -> None:
        """Draw and write one frame."""
        frame = Frame(source_frame.pixels, "bgr8")
        picture = draw_detections(frame, found, keypoint_names=keypoint_names)
        target = self.targets[source_frame.source]
        if target.suffix.lower() not in VIDEO_CODECS:
            save_image(target, picture)
            return
        if self._video is None or self._video_path != target:
            self.close()
            self._video = VideoWriter(target, frame.size, source_frame.rate or _SLIDE_SHOW_RATE)
            self._video_path = target
        self._video.add(picture)

    def close(self) -> None:
        """Finish the video that is being written."""
        if self._video:
            self._video.close()


def _choose_targets(output: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    suffix = output.suffix.lower()
    if suffix in VIDEO_CODECS:
        return dict.fromkeys(sources, output)
    if suffix not in IMAGE_SUFFIXES:
        return _targets_in_folder(output, sources)
    if len(sources) > 1 or not sources[0].is_image:
        raise InputError(f"{output} can hold one image; give a folder or a video ({', '.join(VIDEO_CODECS)})")
    return {sources[0]: output}


def _targets_in_folder(folder: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    targets = {}
    uses = Counter[Path]()
    for source in dict.fromkeys(sources):
        name = _writable_name(source)
        # Sources of one name from different folders must not overwrite each other.
        while uses[name]:
            uses[name] += 1
            name = name.with_stem(f"{name.stem}-{uses[name]}")
        uses[name] = 1
        targets[source] = folder / name
    return targets


def _writable_name(source: Source) -> Path:
    """Return the source's name, with another suffix if colour frames cannot be written in its own format."""
    suffix = source.name.suffix.lower()
    if suffix == ".pgm" or not (source.is_image or suffix in VIDEO_CODECS):
        return source.name.with_suffix(".png" if source.is_image else ".mp4")
    return source.name


class MotWriter:
    """Writes the tracks of one sequence in MOTChallenge's format. Raises InputError if the file cannot be written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = open_in_place(path)
        self._length = 0

    def write(self, frame_index: int, found: Detections) -> None:
        """Add a row for each detection that has a track. `frame_index` counts from 0."""
        rows = []
        for track_id, box, score in zip(
            found.track_id_list(), found.boxes.tolist(), found.scores.tolist(), strict=True
        ):
            if track_id is None:
                continue
            left, top, right, bottom = box
            # The format counts frames and pixels from 1.
            geometry = f"{left + 1:.2f},{top + 1:.2f},{right - left:.2f},{bottom - top:.2f}"
            rows.append(f"{frame_index + 1},{track_id},{geometry},{score:.5f},-1,-1,-1\n")
        data = "".join(rows).encode()
        with naming_write_errors(self._path):
            try:
                write_all(self._descriptor, data)
            except OSError:
                # A row that is cut off would be read as another box.
                with suppress(OSError):
                    os.ftruncate(self._descriptor, self._length)
                raise
        self._length += len(data)

    def close(self) -> None:
        """Close the file."""
        with naming_write_errors(self._path):
            os.close(self._descriptor)
