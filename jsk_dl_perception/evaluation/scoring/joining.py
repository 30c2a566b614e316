"""Which sheet belongs to which frame. What is in doubt is left unjoined, and reported."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels
from jsk_dl_perception.datasets.naming import FrameNamer, split
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run

#: The index of a run, and of a frame in it.
Where = tuple[int, int]
_Key = Callable[[int, str], Hashable]


def join(labels: Labels, runs: Sequence[Run], notes: list[str]) -> dict[int, Where]:
    """The frame of each sheet that has one. No frame has two."""
    sheets = labels.sheets
    if not sheets or sheets[0].stamp is not None:
        return _by_stamp(labels, runs, notes)
    if sheets[0].index is None:
        return _by_name(sheets, runs, notes)
    if len(runs) > 1:
        raise InputError(f"{labels.origin} counts frames, so it is for one source; give --labels once for each")
    indices = enumerate(sheet.index or 0 for sheet in sheets)
    return {number: (0, index) for number, index in indices if index < len(runs[0].frames)}


def _frames(run: Run) -> Iterator[tuple[int, int, str]]:
    return ((index, int(stamp), run.tag(index)) for index, stamp in enumerate(run.frames["stamp"]))


def _by_stamp(labels: Labels, runs: Sequence[Run], notes: list[str]) -> dict[int, Where]:
    # The stamps of a folder's images are made up, and move when an image is added.
    in_folders = all(run.recording.kind == "images" for run in runs)
    # Two cameras may share their stamps, so the frame_id decides if it is of any use.
    if joined := _by_key(labels.sheets, runs, (lambda _, tag: tag) if in_folders else lambda *both: both):
        return joined
    joined = {} if in_folders else _by_key(labels.sheets, runs, lambda stamp, _: stamp)
    for number, (run, index) in list(joined.items())[:1]:
        if frame_id := labels.sheets[number].frame_id:
            theirs = runs[run].tag(index)
            notes.append(f"{labels.origin} has frame_id {frame_id!r}, and the frames {theirs!r}; joined by stamp alone")
    return joined


def _by_key(sheets: Sequence[Annotations], runs: Sequence[Run], key: _Key) -> dict[int, Where]:
    groups = defaultdict[Hashable, tuple[list[int], list[Where]]](lambda: ([], []))
    for number, sheet in enumerate(sheets):
        groups[key(sheet.stamp or 0, sheet.frame_id)][0].append(number)
    for place, run in enumerate(runs):
        for index, stamp, tag in _frames(run):
            if group := groups.get(key(stamp, tag)):
                group[1].append((place, index))
    # Frames that share a stamp are told apart by their order, which is safe only if each has a sheet.
    return {
        number: where
        for numbers, frames in groups.values()
        if len(frames) in (1, len(numbers))
        for number, where in zip(numbers, frames, strict=False)
    }


def _by_name(sheets: Sequence[Annotations], runs: Sequence[Run], notes: list[str]) -> dict[int, Where]:
    numbers = defaultdict[str, list[int]](list)
    frames = defaultdict[str, list[tuple[Where, str]]](list)
    for number, sheet in enumerate(sheets):
        numbers[split(sheet.path or "")[1]].append(number)
    for place, run in enumerate(runs):
        namer = FrameNamer(run.recording, run.topic)
        folder = run.recording.path.parent / run.recording.name
        for index, stamp, tag in _frames(run):
            for name in namer.names(index, stamp, tag):
                if (stem := split(name)[1]) in numbers:
                    frames[stem].append(((place, index), f"{folder}/{name}"))
                    break
    joined = {}
    for stem, candidates in frames.items():
        paths = [sheets[number].path or "" for number in numbers[stem]]
        for number, path in zip(numbers[stem], paths, strict=True):
            best = _likest(path, [its for _, its in candidates])
            rival = None if best is None else _likest(candidates[best][1], paths)
            if best is None or rival is None:
                notes.append(f"{path}: several frames or labels are named {stem}, and their folders do not tell which")
            elif numbers[stem][rival] == number:
                joined[number] = candidates[best][0]
    return joined


def _likest(path: str, others: Sequence[str]) -> int | None:
    """Of files with one stem, that whose folders are most like this one's, unless there is a tie."""
    if len(others) == 1:
        return 0
    folders, _, suffix = split(path)

    def likeness(other: str) -> tuple[int, int, bool]:
        theirs, _, its_suffix = split(other)
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(folders), reversed(theirs), strict=False))
        return len(list(alike)), len(set(folders) & set(theirs)), suffix == its_suffix

    scores = list(map(likeness, others))
    return scores.index(max(scores)) if scores.count(max(scores)) == 1 else None
