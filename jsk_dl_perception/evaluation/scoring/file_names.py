"""Joining labels to frames by the names of their files, also where a labelling tool has changed those."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from jsk_dl_perception.datasets.labels.annotations import Annotations
from jsk_dl_perception.datasets.recordings import FrameNamer
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.images.files import IMAGE_SUFFIXES

#: The index of a run, and of a frame in it.
FrameRef = tuple[int, int]
#: The frame of each `Annotations` that has one, by its index in `Labels.frames`.
Joined = dict[int, FrameRef]
_FramePaths = Iterator[tuple[FrameRef, list[str]]]

_KNOWN_SUFFIXES = (*IMAGE_SUFFIXES, ".xml", ".txt", ".json")
#: The folder of images that goes with each folder of labels.
_IMAGE_FOLDERS = {
    "Annotations": "JPEGImages",
    "SegmentationObject": "JPEGImages",
    "labels": "images",
    "labelTxt": "images",
}
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# Label Studio puts a hash before a name when a file is uploaded, and another when it is exported. A date is no hash.
_LABEL_STUDIO_HASH = re.compile(r"\A(?!(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d)[0-9a-f]{8}(-|__)")
_ROBOFLOW_HASH = re.compile(
    rf"(_({'|'.join(each[1:] for each in IMAGE_SUFFIXES)}))?\.rf\.[0-9a-z]{{16,64}}\Z", re.IGNORECASE
)
_MAX_RENAMINGS = 4


class _PathParts(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    suffix: str

    @property
    def split(self) -> str | None:
        """The split that the file's folder or the one above is named after, as in labels/val and valid/labels."""
        return next(filter(None, (_SPLITS.get(folder.lower()) for folder in reversed(self.folders[-2:]))), None)


def join_by_name(
    labelled: Sequence[Annotations], runs: Sequence[Run], problems: list[str], excluded: Container[FrameRef] = ()
) -> Joined:
    """Join by the stem of the file name, or else by the one that it had before a tool changed it.

    What is ambiguous is left unjoined, and added to `problems`. The `excluded` frames get no labels.
    """
    paths = [annotations.path or "" for annotations in labelled]
    joined, without_namesake = _join_by_stem(paths, _frame_paths(runs, excluded), problems)
    renamed = {number: stems for number in without_namesake if (stems := _earlier_stems(paths[number]))}
    if renamed:
        joined |= _join_renamed(renamed, paths, runs, excluded, set(joined.values()), problems)
    return joined


def _join_by_stem(paths: Sequence[str], frame_paths: _FramePaths, problems: list[str]) -> tuple[Joined, list[int]]:
    """Return what is joined, and the labels whose stem no frame has.

    Where several share a stem, a pair must be each other's most similar.
    """
    labels = [_as_image(_split_path(path)) for path in paths]
    labelled_splits = {label.split for label in labels} - {None}
    numbers_by_stem = defaultdict[str, list[int]](list)
    for number, label in enumerate(labels):
        numbers_by_stem[label.stem].append(number)
    joined = {}
    for stem, frames in _frames_by_stem(frame_paths, set(numbers_by_stem)).items():
        numbers = numbers_by_stem.pop(stem)
        namesakes = [labels[number] for number in numbers]
        images = [image for _, image in frames]
        for number, label in zip(numbers, namesakes, strict=True):
            best_frame = _most_similar(label, images)
            best_label = None if best_frame is None else _most_similar(images[best_frame], namesakes)
            if best_frame is None or best_label is None:
                doubt = f"several frames or labels are named {stem}, and their folders do not tell which"
                problems.append(f"{paths[number]}: {doubt}")
                continue
            frame, image = frames[best_frame]
            # Where the image's own split has labels, those of another split are for another image of that name.
            is_of_other_split = image.split in labelled_splits and label.split not in (None, image.split)
            if numbers[best_label] == number and not is_of_other_split:
                joined[number] = frame
    return joined, [number for numbers in numbers_by_stem.values() for number in numbers]


def _frames_by_stem(frame_paths: _FramePaths, stems: set[str]) -> dict[str, list[tuple[FrameRef, _PathParts]]]:
    """Return the frames that go by one of these stems, each with the path that it would have as an image."""
    frames = defaultdict[str, list[tuple[FrameRef, _PathParts]]](list)
    for frame, paths in frame_paths:
        for image in map(_split_path, paths):
            if image.stem in stems:
                frames[image.stem].append((frame, image))
                break
    return frames


def _join_renamed(
    renamed: dict[int, list[str]],
    paths: Sequence[str],
    runs: Sequence[Run],
    excluded: Container[FrameRef],
    taken: set[FrameRef],
    problems: list[str],
) -> Joined:
    """Join labels by their earlier stems, where exactly one label and one frame that has none go together."""
    frames_by_stem: dict[str, list[FrameRef]] = {stem: [] for stems in renamed.values() for stem in stems}
    for frame, frame_paths in _frame_paths(runs, excluded):
        for stem in {_plain(_split_path(path).stem) for path in frame_paths} & frames_by_stem.keys():
            frames_by_stem[stem].append(frame)
    candidates = {}
    claims = defaultdict[FrameRef, int](int)
    for number, stems in renamed.items():
        candidates[number] = next(filter(None, map(frames_by_stem.get, stems)), [])
        for frame in candidates[number]:
            claims[frame] += 1
    joined = {}
    for number, frames in candidates.items():
        if len(frames) == 1 and claims[frames[0]] == 1 and frames[0] not in taken:
            joined[number] = frames[0]
        elif frames:
            run_index, index = frames[0]
            problems.append(
                f"{paths[number]} may be a renamed {runs[run_index].title(index)}, "
                "but several frames or labels had that name; not joined"
            )
    return joined


def is_renamed(path: str) -> bool:
    """Return whether a file's name looks as if a tool had changed it."""
    return bool(_earlier_stems(path))


def _earlier_stems(path: str) -> list[str]:
    """Return the stems that a file may have had before tools renamed it, the latest first. Empty if none did."""
    stems = []
    # Label Studio names a file by its URL, which for local files is /data/local-files/?d=PATH.
    address, _, query = path.partition("?")
    stem = _split_path(unquote(query.removeprefix("d=") if query.startswith("d=") else address)).stem
    if stem != _split_path(path).stem:
        stems.append(stem)
    for _ in range(_MAX_RENAMINGS):
        # Either may have been the last, so both are tried.
        shorter = [pattern.sub("", stem) for pattern in (_LABEL_STUDIO_HASH, _ROBOFLOW_HASH) if pattern.search(stem)]
        if not shorter:
            break
        stems += shorter
        stem = shorter[0]
    return list(filter(None, map(_plain, stems)))


def _plain(stem: str) -> str:
    """Return a stem without its punctuation, which Label Studio turns into underscores and Roboflow into hyphens."""
    return re.sub(r"[\W_]+", "_", stem).strip("_")


def _frame_paths(runs: Sequence[Run], excluded: Container[FrameRef]) -> _FramePaths:
    """Yield each frame with the paths that it could have as an image."""
    for run_index, run in enumerate(runs):
        namer = FrameNamer(run.recording, run.topic)
        folder = run.recording.path.parent / run.recording.name
        for index, stamp in enumerate(run.frames["stamp"]):
            names = namer.names(index, int(stamp), run.tag(index))
            if (run_index, index) not in excluded:
                yield (run_index, index), [f"{folder}/{name}" for name in names]


def _split_path(path: str) -> _PathParts:
    """Split a POSIX or Windows path. A dot starts a suffix only if that is an image's or a label file's."""
    file = PurePosixPath(path.replace("\\", "/"))
    suffix = file.suffix.lower()
    if suffix in _KNOWN_SUFFIXES:
        return _PathParts(file.parts[:-1], file.stem, suffix)
    return _PathParts(file.parts[:-1], file.name, "")


def _as_image(label: _PathParts) -> _PathParts:
    """Return a label's path in the folder of its image. Other folders hold masks and previews of the same name."""
    return label._replace(folders=tuple(_IMAGE_FOLDERS.get(folder, folder) for folder in label.folders))


def _most_similar(path: _PathParts, candidates: Sequence[_PathParts]) -> int | None:
    """Return the index of the candidate whose folders are most like the path's, or None if there is a tie."""
    similarities = [_similarity(path, candidate) for candidate in candidates]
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
