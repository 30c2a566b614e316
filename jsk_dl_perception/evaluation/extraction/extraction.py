"""Writing recordings' frames as image files, with a model's detections as pre-labels for a person to correct."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.extraction.folder import ExtractionFolder
from jsk_dl_perception.evaluation.extraction.frames import FrameReader, NamedFrame
from jsk_dl_perception.evaluation.extraction.selection import Selector
from jsk_dl_perception.evaluation.extraction.uncertainty import Examiner
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.images.files import Source


@dataclass
class ExtractionCounts:
    """What became of the frames."""

    images: int = 0
    boxes: int = 0
    #: Those that could not be read.
    skipped: int = 0
    #: Those that the folder has, or had until somebody deleted them.
    known: int = 0
    #: Those that `--best` dropped because they look like another.
    duplicates: int = 0


class Extraction:
    """One run of `extract`. Without a detector it writes no labels."""

    def __init__(
        self, reader: FrameReader, folder: ExtractionFolder, detector: FixedBackendDetector | None, every: int
    ) -> None:
        self.counts = ExtractionCounts()
        self._reader = reader
        self._folder = folder
        self._detector = detector
        self._every = every

    def write_all(self) -> None:
        """Write every Nth frame of each recording, unless the folder knows it."""
        for named, is_known in self._candidates():
            if not is_known:
                self._write(named)

    def write_best(self, count: int, examiner: Examiner | None) -> dict[str, list[str]]:
        """Write the best of those frames, and return each image's name with the reasons for it.

        The recordings are read twice, since no frame is kept in memory.
        """
        selector = Selector(count, examiner, self._folder.image_paths)
        for named, is_known in self._candidates():
            selector.offer(named, is_known)
        chosen = selector.choose()
        self.counts.duplicates = selector.duplicates
        written = {}
        for recording in self._reader.recordings:
            left = {each.index: reasons for each, reasons in chosen if each.recording is recording}
            for named in self._reader.frames(recording) if left else ():
                if reasons := left.pop(named.index, None):
                    written[self._write(named, reasons)] = reasons
                if not left:
                    break
        return written

    def _candidates(self) -> Iterator[tuple[NamedFrame, bool]]:
        """Yield every Nth frame that can be read and each that the folder knows, and whether it does.

        Raises InputError if two images of one recording would share a label file.
        """
        for recording in self._reader.recordings:
            _refuse_namesakes(recording.images[:: self._every])
        for recording in self._reader.recordings:
            is_readable = False
            for named in self._reader.frames(recording):
                is_due = named.index % self._every == 0
                is_known = self._folder.has(named, compare_pixels=is_due)
                if is_known or (is_due and named.decoded):
                    is_readable = True
                    self.counts.known += is_known and is_due
                    yield named, is_known
                elif is_due:
                    self.counts.skipped += 1
            if not is_readable:
                self._reader.failures.setdefault(recording, InputError(f"no frame of {recording.path} can be read"))

    def _write(self, named: NamedFrame, reasons: Sequence[str] = ()) -> str:
        frame = named.decoded
        if frame is None:
            raise InputError(f"{named.recording.path} has changed while it was read")
        found = self._detector.detect(frame) if self._detector else Detections.empty()
        name = self._folder.add(named, frame, found, reasons)
        self.counts.images += 1
        self.counts.boxes += len(found)
        return name


def _refuse_namesakes(images: Sequence[Source]) -> None:
    for stem, count in Counter(image.name.with_suffix("") for image in images).most_common(1):
        if count > 1:
            raise InputError(f"two images are named {stem}, so their labels could not be told apart; rename one")
