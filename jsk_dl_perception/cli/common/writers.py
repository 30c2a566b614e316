"""The writers of `jsk-dl detect`: annotated images and videos, and tracks in MOTChallenge's format."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import naming_write_errors
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import IMAGE_SUFFIXES, VIDEO_CODECS, Source, SourceFrame, VideoWriter, save_image

# The frame rate of a video that is made of still images.
_SLIDE_SHOW_RATE = 1.0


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

    def write(self, source_frame: SourceFrame, found: Detections) -> None:
        """Draw and write one frame."""
        frame = Frame(source_frame.pixels, "bgr8")
        target = self.targets[source_frame.source]
        if target.suffix.lower() not in VIDEO_CODECS:
            save_image(target, draw_detections(frame, found))
            return
        if self._video is None or self._video_path != target:
            self.close()
            self._video = VideoWriter(target, frame.size, source_frame.rate or _SLIDE_SHOW_RATE)
            self._video_path = target
        self._video.add(draw_detections(frame, found))

    def close(self) -> None:
        """Finish the video that is being written."""
        if self._video:
            self._video.close()
            self._video = None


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
        with naming_write_errors(path):
            self._file = path.open("wb", buffering=0)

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
            while data:
                written = self._file.write(data)
                data = data[written:]

    def close(self) -> None:
        """Close the file."""
        self._file.close()
