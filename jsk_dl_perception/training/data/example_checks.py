"""The examples of one set: its images, joined to their labels and checked against them as `eval` does."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run, RunBuilder
from jsk_dl_perception.evaluation.scoring.ground_truth import gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.training.data.examples import Example, read_image
from jsk_dl_perception.training.data.image_sets import ImageSet


class _ImageCheck(NamedTuple):
    """What reading an image file has shown. With a `problem`, it cannot be used."""

    size: tuple[int, int] = (0, 0)
    digest: bytes = b""
    problem: str | None = None


def check_examples(
    found: ImageSet, labels: Labels, unlabelled_is_empty: bool, threads: int
) -> tuple[list[Example], list[str]]:
    """Read every image once, and return the examples that can be used and what is wrong with the others.

    An object's `class_id` indexes the labels' own names. Raises InputError if there is no example at all.
    """
    images = found.images
    checks = _check_images(images, threads)
    problems = [check.problem for check in checks if check.problem]
    if len(problems) == len(images):
        raise InputError(f"no image can be read: {problems[0]}")

    run = _images_as_run(images, [check.size for check in checks])
    for index, check in enumerate(checks):
        if check.problem:
            run.skip(index, check.problem)
    ground_truth = gather_ground_truth([run], [labels], unlabelled_is_empty, if_unusable="the frame is left out")
    if not len(ground_truth.frames):
        raise InputError(f"{run.recording.path}: {why_nothing_is_labelled(ground_truth, [run])}")
    problems += ground_truth.problems
    if not found.is_subset:
        problems += [f"{title}: there is no such image" for title in ground_truth.unmatched]

    examples = {}
    for number, (_, index) in enumerate(ground_truth.frames.tolist()):
        check = checks[index]
        objects = ground_truth.objects_in(number)
        is_model_labelled = number in ground_truth.model_labelled
        examples[index] = Example(images[index], check.size, check.digest, objects, is_model_labelled)
    for index, check in enumerate(checks):
        if index not in examples and not check.problem:
            problems.append(f"{images[index]} has no usable labels; left out (see --unlabelled-is-empty)")
    # A list's order, or that of a label file, must not change the run.
    return sorted(examples.values(), key=lambda example: example.path), problems


def _images_as_run(paths: Sequence[Path], sizes: Sequence[tuple[int, int]]) -> Run:
    """Return the images as a run without detections, which is what evaluation joins labels to."""
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    builder = RunBuilder(Recording(folder, "images"))
    for path, size in zip(paths, sizes, strict=True):
        builder.append(None, tag=str(path.relative_to(folder)), size=size)
    return builder.build()


def _check_images(paths: Sequence[Path], threads: int) -> list[_ImageCheck]:
    pool = ThreadPoolExecutor(threads)
    try:
        return list(with_progress(pool.map(_check_image, paths), "checking", len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)


def _check_image(path: Path) -> _ImageCheck:
    try:
        pixels, digest = read_image(path)
    except InputError as error:
        return _ImageCheck(problem=f"{error}; left out")
    return _ImageCheck((pixels.shape[1], pixels.shape[0]), digest)
