"""The labelled frames of some runs, with their objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.annotations import (
    ANNOTATION_DTYPE,
    Annotations,
    Labels,
    Table,
    check_annotations,
)
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.joining import Where, join


@dataclass
class GroundTruth:
    """`frames` has a run's and a frame's index on each row. `ends` counts the objects up to and with each frame's."""

    frames: NDArray[np.int64]
    ends: NDArray[np.int64]
    objects: Table
    names: list[str]
    #: The labels' own ids, if they are one COCO file.
    image_ids: list[int | str] | None = None
    category_ids: dict[str, int | str] = field(default_factory=dict)
    #: The sheets that belong to no frame, and what was wrong with others.
    unmatched: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    model_labelled: int = 0

    def objects_in(self, number: int) -> Table:
        """The objects of one of `frames`."""
        return self.objects[self.ends[number - 1] if number else 0 : self.ends[number]]


def class_names(labels: Sequence[Labels]) -> list[str]:
    """Those of all the labels, each once."""
    return list(dict.fromkeys(name for each in labels for name in each.names))


def gather_ground_truth(
    runs: Sequence[Run], labels: Sequence[Labels], unlabelled_is_empty: bool = False
) -> GroundTruth:
    """`labels` has one entry for each run, and several runs may share one. Skipped frames are left out."""
    distinct = list({id(each): each for each in labels}.values())
    names = class_names(distinct)
    unmatched = list[str]()
    problems = list[str]()
    found: dict[Where, tuple[Annotations, Labels]] = {}
    for each in distinct:
        places = [place for place, its in enumerate(labels) if its is each]
        problems += each.problems
        joined = join(each, [runs[place] for place in places], problems)
        found |= {(places[run], index): (each.sheets[number], each) for number, (run, index) in joined.items()}
        unmatched += [sheet.title for number, sheet in enumerate(each.sheets) if number not in joined]
    for run, each in zip(runs, labels, strict=True):
        run.lose(each.losses)
    done = [(place, int(index)) for place, run in enumerate(runs) for index in np.flatnonzero(run.frames["done"])]
    order = [where for where in done if where in found or (unlabelled_is_empty and found)]
    has_ids = [each.format for each in distinct] == ["coco"] and all(where in found for where in order)
    if has_ids:
        # The order of frames settles equal scores, and pycocotools goes by id.
        order.sort(key=lambda where: (isinstance(key := found[where][0].id, str), key))
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = {id(each): np.array([numbers[name] for name in each.names], np.uint32) for each in distinct}
    kept = list[Where]()
    ends = list[int]()
    objects = bytearray()
    for where in order:
        if where in found:
            sheet, each = found[where]
            width, height = runs[where[0]].frames["size"][where[1]].tolist()
            try:
                own = check_annotations(sheet, each, (width, height), problems)
            except InputError as error:
                problems.append(f"{error}; the frame is not scored")
                continue
            own["name"] = renumbered[id(each)][own["name"]]
            objects += own.tobytes()
        kept.append(where)
        ends.append(len(objects) // ANNOTATION_DTYPE.itemsize)
    frames = np.array(kept, np.int64).reshape(-1, 2)
    truth = GroundTruth(frames, np.array(ends, np.int64), np.frombuffer(objects, ANNOTATION_DTYPE), names)
    truth.unmatched = unmatched
    truth.problems = problems
    truth.model_labelled = sum(each.model_labelled for each in distinct)
    if has_ids:
        truth.image_ids = [key for where in kept if (key := found[where][0].id) is not None]
        truth.category_ids = distinct[0].category_ids
    return truth


def why_nothing_is_labelled(truth: GroundTruth, runs: Sequence[Run]) -> str:
    """For a truth without frames."""
    reasons = truth.problems[-1:]
    if truth.unmatched:
        reasons.insert(
            0, f"the labels are for {truth.unmatched[0]} and the like, and the first frame is {runs[0].title(0)}"
        )
    return f"no frame has labels: {'; '.join(reasons) or 'the labelled ones were all skipped'}"
