"""Joining labels that count frames, as MOT's and CVAT's tracks do, to a recording.

A frame is known by its position, unless image files carry numbers of their own: every third frame of a video may have
been exported as 1, 4, 7 and so on.
"""

import re

from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

_TRAILING_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,20}\Z")


def join_by_number(labels: Labels, run: Run, problems: list[str]) -> dict[int, int]:
    """Return the index in the run for each entry of `labels.frames` that has one. A doubt is added to `problems`."""
    wanted = [annotations.index or 0 for annotations in labels.frames]
    indices = _choose_numbering(labels, set(wanted), run, problems)
    by_index = {index: position for position, index in enumerate(indices)}
    return {number: by_index[index] for number, index in enumerate(wanted) if index in by_index}


def _choose_numbering(labels: Labels, wanted: set[int], run: Run, problems: list[str]) -> list[int]:
    """Return, for each frame of the run, the index from 0 by which the labels know it."""
    positions = list(range(len(run.frames)))
    prefix, numbers = _file_numbers(run)
    if not numbers or numbers in (positions, [position + 1 for position in positions]):
        return positions
    first = 1 if labels.format == "mot" and 0 not in numbers else 0
    by_name = [number - first for number in numbers]
    fits_positions = wanted <= set(positions)
    fits_names = wanted <= set(by_name)
    # Names such as frame_000030 may count from 0, though the labels count from 1.
    if prefix and not fits_positions and not fits_names and wanted <= set(numbers):
        return numbers
    # Numbers that no label has are of another kind, such as stamps.
    if wanted.isdisjoint(by_name):
        return positions
    if fits_names and not fits_positions:
        return by_name
    # Bare numbers are MOT's own way of naming frames. Those of IMG_0003 are more likely a camera's.
    uses_names = not fits_positions or (fits_names and not prefix)
    rule = "the numbers in the images' names" if uses_names else "the images' order, not by the numbers in their names"
    problems.append(f"{labels.origin} counts frames, and is joined by {rule}; check that this is meant")
    return by_name if uses_names else positions


def _file_numbers(run: Run) -> tuple[str, list[int]]:
    """Return the start that the images' names share, and their numbers. Both are empty unless each has its own."""
    prefixes = set()
    numbers = []
    for index in range(len(run.frames)):
        # In a bag that `jsk-dl pack` made of images, the tag is the image's name too.
        folder, slash, name = run.tag(index).rpartition("/")
        stem = name.rpartition(".")[0]
        match = _TRAILING_NUMBER.search(stem)
        if not match or not name.lower().endswith(IMAGE_SUFFIXES):
            return "", []
        prefixes.add((folder + slash, stem[: match.start()]))
        numbers.append(int(match[0]))
    if len(prefixes) != 1 or len(set(numbers)) < len(numbers):
        return "", []
    ((_, prefix),) = prefixes
    return prefix, numbers
