"""Images that have been read once, joined to their labels and checked against them, all as `eval` does it."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Table
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE, FRAME_DTYPE, Run
from jsk_dl_perception.evaluation.scoring.ground_truth import gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.images.compressed import decode
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.training.data.sources import Source


@dataclass(frozen=True)
class Example:
    """`objects` are rows of OBJECT, in pixels. `digest` is that of the file's bytes."""

    path: Path
    size: tuple[int, int]
    digest: bytes
    objects: Table

    def pixels(self) -> Pixels:
        """The image as bgr8."""
        pixels, digest = _read(self.path)
        if digest != self.digest:
            raise InputError(f"{self.path} has changed since the run began; put it back, and go on with --resume")
        return pixels


def _read(path: Path) -> tuple[Pixels, bytes]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path)), hashlib.sha256(data).digest()


def _look_at(path: Path) -> tuple[tuple[int, int], bytes, str]:
    try:
        pixels, digest = _read(path)
    except InputError as error:
        return (0, 0), b"", f"{error}; left out"
    return (pixels.shape[1], pixels.shape[0]), digest, ""


def as_run(paths: Sequence[Path], sizes: Sequence[tuple[int, int]], names: Sequence[str] = ()) -> Run:
    """The images as a run without detections."""
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    frames = np.zeros(len(paths), FRAME_DTYPE)
    frames["tag"] = np.arange(len(paths))
    frames["size"] = sizes
    frames["done"] = frames["size"].all(axis=1)
    tags = [str(path.relative_to(folder)) for path in paths]
    return Run(Recording(folder, "images"), None, list(names), frames, tags, np.empty(0, DETECTION_DTYPE))


def check(source: Source, unlabelled_is_empty: bool, threads: int, problems: list[str]) -> list[Example]:
    """The images that can be used. An object's `name` indexes the names of the source's labels."""
    pool = ThreadPoolExecutor(threads)
    try:
        looks = list(with_progress(pool.map(_look_at, source.images), "checking", len(source.images)))
    finally:
        pool.shutdown(cancel_futures=True)
    sizes, digests, troubles = zip(*looks, strict=True)
    if all(troubles):
        raise InputError(f"no image can be read: {troubles[0]}")
    run = as_run(source.images, sizes)
    truth = gather_ground_truth([run], [source.labels], unlabelled_is_empty)
    if not len(truth.frames):
        raise InputError(f"{run.recording.path}: {why_nothing_is_labelled(truth, [run])}")
    indices = truth.frames[:, 1].tolist()
    unused = [source.images[index] for index in sorted(set(range(len(sizes))) - set(indices)) if not troubles[index]]
    problems += [*filter(None, troubles), *(text.replace("is not scored", "is left out") for text in truth.problems)]
    problems += [f"{title}: there is no such image" for title in truth.unmatched if not source.partial]
    problems += [f"{path} has no usable labels; left out (see --unlabelled-is-empty)" for path in unused]
    examples = [Example(source.images[at], sizes[at], digests[at], truth.objects_in(n)) for n, at in enumerate(indices)]
    # A list's order, or that of a label file, must not change the run.
    return sorted(examples, key=lambda example: example.path)
