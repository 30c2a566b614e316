"""`jsk-dl detect --output`: where each source's annotated copy goes, and the writing of it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.drawing import draw
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import IMAGE_SUFFIXES, VIDEO_CODECS, Source, SourceFrame, VideoWriter, save_image

_SLIDES_A_SECOND = 1.0


class Annotated:
    """`output` is a video for all frames, an image for one image, or else a folder with a file for each source."""

    def __init__(self, output: Path, sources: Sequence[Source]) -> None:
        self._video: tuple[Path, VideoWriter] | None = None
        if output.suffix.lower() in VIDEO_CODECS:
            self.targets = dict.fromkeys(sources, output)
        elif output.suffix.lower() in IMAGE_SUFFIXES:
            if len(sources) > 1 or not sources[0].is_image:
                raise InputError(f"{output} can hold one image; give a folder or a video ({', '.join(VIDEO_CODECS)})")
            self.targets = {sources[0]: output}
        else:
            self.targets = _in_folder(output, sources)

    def add(self, picture: SourceFrame, found: Detections) -> None:
        """Draw and write one frame."""
        frame = Frame(picture.pixels, "bgr8")
        target = self.targets[picture.source]
        if target.suffix.lower() not in VIDEO_CODECS:
            save_image(target, draw(frame, found))
            return
        if self._video is None or self._video[0] != target:
            self.close()
            self._video = target, VideoWriter(target, frame.size, picture.rate or _SLIDES_A_SECOND)
        self._video[1].add(draw(frame, found))

    def close(self) -> None:
        """Finish the video that is being written."""
        if self._video:
            self._video[1].close()
            self._video = None


def _in_folder(folder: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    targets = {}
    uses = Counter[Path]()
    for source in dict.fromkeys(sources):
        name = source.name
        suffix = source.name.suffix.lower()
        if suffix == ".pgm" or not (source.is_image or suffix in VIDEO_CODECS):
            name = name.with_suffix(".png" if source.is_image else ".mp4")
        # Sources of one name from different folders must not overwrite each other.
        while uses[name]:
            uses[name] += 1
            name = name.with_stem(f"{name.stem}-{uses[name]}")
        uses[name] = 1
        targets[source] = folder / name
    return targets
