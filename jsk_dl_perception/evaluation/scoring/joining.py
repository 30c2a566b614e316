"""Joining annotations to the frames that they label: by stamp, by frame number or by file name.

What is in doubt is left unjoined, and reported.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

#: The index of a run, and of a frame in it.
FrameRef = tuple[int, int]
#: The frame of each `Annotations` that has one, by its index in `Labels.frames`.
Joined = dict[int, FrameRef]
_KNOWN_SUFFIXES = (*IMAGE_SUFFIXES, ".xml", ".txt")


def join_to_frames(labels: Labels, runs: Sequence[Run], problems: list[str]) -> Joined:
    """Find the frame of each of the labels' annotations. No frame gets two. Doubts are added to `problems`.

    Raises InputError if labels that count frames are given for several runs.
    """
    if not labels.frames or labels.frames[0].stamp is not None:
        return _join_by_header(labels, runs, problems)
    if labels.frames[0].index is None:
        return _join_by_name(labels.frames, runs, problems)
    if len(runs) > 1:
        raise InputError(f"{labels.origin} counts frames, so it is for one source; give --labels once for each")
    indices = [annotations.index or 0 for annotations in labels.frames]
    return {number: (0, index) for number, index in enumerate(indices) if index < len(runs[0].frames)}


def _stamps_and_tags(run: Run) -> Iterator[tuple[int, int, str]]:
    """Yield each frame's index, stamp and tag."""
    for index, stamp in enumerate(run.frames["stamp"]):
        yield index, int(stamp), run.tag(index)


def _join_by_header(labels: Labels, runs: Sequence[Run], problems: list[str]) -> Joined:
    # The stamps of a folder's images are made up, and move when an image is added.
    if all(run.recording.kind == "images" for run in runs):
        return _join_by_key(labels.frames, runs, key=lambda stamp, frame_id: frame_id)
    # Two cameras may share their stamps, so the frame_id decides if it is of any use.
    joined = _join_by_key(labels.frames, runs, key=lambda stamp, frame_id: (stamp, frame_id))
    if joined:
        return joined
    joined = _join_by_key(labels.frames, runs, key=lambda stamp, frame_id: stamp)
    if joined:
        number, (run_index, index) = next(iter(joined.items()))
        frame_id = labels.frames[number].frame_id
        if frame_id:
            tag = runs[run_index].tag(index)
            problems.append(f"{labels.origin} has frame_id {frame_id!r}, and the frames {tag!r}; joined by stamp alone")
    return joined


def _join_by_key(labelled: Sequence[Annotations], runs: Sequence[Run], key: Callable[[int, str], Hashable]) -> Joined:
    """Join annotations and frames for whose stamp and frame_id `key` returns the same."""
    numbers_by_key = defaultdict[Hashable, list[int]](list)
    for number, annotations in enumerate(labelled):
        numbers_by_key[key(annotations.stamp or 0, annotations.frame_id)].append(number)
    frames_by_key: dict[Hashable, list[FrameRef]] = {each: [] for each in numbers_by_key}
    for run_index, run in enumerate(runs):
        for index, stamp, tag in _stamps_and_tags(run):
            frames = frames_by_key.get(key(stamp, tag))
            if frames is not None:
                frames.append((run_index, index))
    joined: Joined = {}
    for numbers, frames in zip(numbers_by_key.values(), frames_by_key.values(), strict=True):
        # Frames that share a stamp are told apart by their order, which is safe only if each has annotations.
        if len(frames) in (1, len(numbers)):
            joined.update(zip(numbers, frames, strict=False))
    return joined


def _join_by_name(labelled: Sequence[Annotations], runs: Sequence[Run], problems: list[str]) -> Joined:
    """Join by the stem of the file name. Where several share it, a pair must be each other's most similar."""
    numbers_by_stem = defaultdict[str, list[int]](list)
    for number, annotations in enumerate(labelled):
        numbers_by_stem[_split_path(annotations.path or "").stem].append(number)
    joined = {}
    for stem, frames in _frames_by_stem(runs, set(numbers_by_stem)).items():
        numbers = numbers_by_stem[stem]
        label_paths = [labelled[number].path or "" for number in numbers]
        frame_paths = [path for _, path in frames]
        for number, path in zip(numbers, label_paths, strict=True):
            best_frame = _most_similar(path, frame_paths)
            best_label = None if best_frame is None else _most_similar(frame_paths[best_frame], label_paths)
            if best_frame is None or best_label is None:
                problems.append(
                    f"{path}: several frames or labels are named {stem}, and their folders do not tell which"
                )
            elif numbers[best_label] == number:
                joined[number], _ = frames[best_frame]
    return joined


def _frames_by_stem(runs: Sequence[Run], stems: set[str]) -> dict[str, list[tuple[FrameRef, str]]]:
    """Return the frames that go by one of these stems, each with the path that it would have as an image."""
    frames = defaultdict[str, list[tuple[FrameRef, str]]](list)
    for run_index, run in enumerate(runs):
        namer = FrameNamer(run.recording, run.topic)
        folder = run.recording.path.parent / run.recording.name
        for index, stamp, tag in _stamps_and_tags(run):
            for name in namer.names(index, stamp, tag):
                stem = _split_path(name).stem
                if stem in stems:
                    frames[stem].append(((run_index, index), f"{folder}/{name}"))
                    break
    return frames


class _PathParts(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    suffix: str


def _split_path(path: str) -> _PathParts:
    """Split a POSIX or Windows path. A dot starts a suffix only if that is an image's or a label file's."""
    file = PurePosixPath(path.replace("\\", "/"))
    suffix = file.suffix.lower()
    if suffix in _KNOWN_SUFFIXES:
        return _PathParts(file.parts[:-1], file.stem, suffix)
    return _PathParts(file.parts[:-1], file.name, "")


def _most_similar(path: str, candidates: Sequence[str]) -> int | None:
    """Return the index of the candidate whose folders are most like the path's, or None if there is a tie."""
    if len(candidates) == 1:
        return 0
    parts = _split_path(path)
    similarities = [_similarity(parts, _split_path(candidate)) for candidate in candidates]
    best = max(similarities)
    return similarities.index(best) if similarities.count(best) == 1 else None


def _similarity(first: _PathParts, second: _PathParts) -> tuple[int, int, bool]:
    """Return how many innermost folders agree, how many folders are shared, and whether the suffixes agree."""
    innermost = 0
    for folder, other in zip(reversed(first.folders), reversed(second.folders), strict=False):
        if folder != other:
            break
        innermost += 1
    return innermost, len(set(first.folders) & set(second.folders)), first.suffix == second.suffix
