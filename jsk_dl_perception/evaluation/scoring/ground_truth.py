"""`GroundTruth`: the labelled frames of some runs, with their checked objects in one table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
from jsk_dl_perception.evaluation.scoring.joining import FrameRef, join_to_frames


@dataclass
class GroundTruth:
    """The frames that are scored, and their objects. A frame's *number* is its row in `frames`."""

    #: [N, 2]: the index of a run, and of a frame in it.
    frames: NDArray[np.int64]
    #: [N]: the number of objects up to and including each frame's.
    ends: NDArray[np.int64]
    #: Of ANNOTATION_DTYPE, in pixels. The class ids index `names`.
    objects: Table
    names: list[str]
    #: The labels' own ids, if they are one COCO file.
    image_ids: list[int | str] | None = None
    category_ids: dict[str, int | str] = field(default_factory=dict)
    #: The titles of the annotations that belong to no frame.
    unmatched: list[str] = field(default_factory=list)
    #: What was left out or changed, and why.
    problems: list[str] = field(default_factory=list)
    #: How many frames' labels a model made, and nobody has reviewed.
    model_labelled: int = 0

    def objects_in(self, number: int) -> Table:
        """Return the objects of the frame with this number."""
        start = self.ends[number - 1] if number else 0
        return self.objects[start : self.ends[number]]


def class_names(labels: Sequence[Labels]) -> list[str]:
    """Return the class names of all the labels, each once."""
    return list(dict.fromkeys(name for each in labels for name in each.names))


def gather_ground_truth(
    runs: Sequence[Run],
    labels: Sequence[Labels],
    unlabelled_is_empty: bool = False,
    if_unusable: str = "the frame is not scored",
) -> GroundTruth:
    """Join labels to the runs' frames, and check their boxes. Skipped frames are left out.

    `labels` has one entry for each run, and several runs may share one. What is missing from a bag of labels is added
    to its runs' losses. `if_unusable` ends the problem that is reported for a frame whose annotations do not fit it.
    """
    sources = _distinct(labels)
    problems: list[str] = []
    labelled, unmatched = _join_all(runs, labels, problems)
    for run, source in zip(runs, labels, strict=True):
        run.add_losses(source.losses)

    frames = _processed_frames(runs)
    if not (unlabelled_is_empty and labelled):
        frames = [frame for frame in frames if frame in labelled]
    is_one_coco_file = len(sources) == 1 and sources[0].format == "coco"
    has_image_ids = is_one_coco_file and all(frame in labelled for frame in frames)
    if has_image_ids:
        # The order of frames decides between equal scores, and pycocotools goes by id.
        frames.sort(key=lambda frame: _image_id_order(labelled[frame].annotations))

    names = class_names(sources)
    indices = {name: index for index, name in enumerate(names)}
    class_ids = {id(source): np.array([indices[name] for name in source.names], np.uint32) for source in sources}
    kept: list[FrameRef] = []
    ends: list[int] = []
    packed = bytearray()
    for frame in frames:
        if frame in labelled:
            annotations, source = labelled[frame]
            try:
                objects = check_annotations(annotations, source, _frame_size(runs, frame), problems)
            except InputError as error:
                problems.append(f"{error}; {if_unusable}")
                continue
            objects["class_id"] = class_ids[id(source)][objects["class_id"]]
            packed += objects.tobytes()
        kept.append(frame)
        ends.append(len(packed) // ANNOTATION_DTYPE.itemsize)

    ground_truth = GroundTruth(
        frames=np.array(kept, np.int64).reshape(-1, 2),
        ends=np.array(ends, np.int64),
        objects=np.frombuffer(packed, ANNOTATION_DTYPE),
        names=names,
        unmatched=unmatched,
        problems=problems,
        model_labelled=sum(source.model_labelled for source in sources),
    )
    if has_image_ids:
        image_ids = (labelled[frame].annotations.image_id for frame in kept)
        ground_truth.image_ids = [image_id for image_id in image_ids if image_id is not None]
        ground_truth.category_ids = sources[0].category_ids
    return ground_truth


def why_nothing_is_labelled(ground_truth: GroundTruth, runs: Sequence[Run]) -> str:
    """Return the error message for a ground truth without frames."""
    reasons = []
    if ground_truth.unmatched:
        example = ground_truth.unmatched[0]
        reasons.append(f"the labels are for {example} and the like, and the first frame is {runs[0].title(0)}")
    reasons += ground_truth.problems[-1:]
    return f"no frame has labels: {'; '.join(reasons) or 'the labelled ones were all skipped'}"


class _FrameLabels(NamedTuple):
    """One frame's annotations, and the labels that they are part of."""

    annotations: Annotations
    source: Labels


def _distinct(labels: Sequence[Labels]) -> list[Labels]:
    return list({id(each): each for each in labels}.values())


def _join_all(
    runs: Sequence[Run], labels: Sequence[Labels], problems: list[str]
) -> tuple[dict[FrameRef, _FrameLabels], list[str]]:
    """Return each labelled frame's annotations, and the titles of the annotations that belong to no frame."""
    labelled = {}
    unmatched = []
    for source in _distinct(labels):
        problems += source.problems
        run_indices = [index for index, each in enumerate(labels) if each is source]
        joined = join_to_frames(source, [runs[index] for index in run_indices], problems)
        for number, (position, index) in joined.items():
            labelled[run_indices[position], index] = _FrameLabels(source.frames[number], source)
        unmatched += [annotations.title for number, annotations in enumerate(source.frames) if number not in joined]
    return labelled, unmatched


def _processed_frames(runs: Sequence[Run]) -> list[FrameRef]:
    frames = []
    for run_index, run in enumerate(runs):
        frames += [(run_index, index) for index in np.flatnonzero(run.frames["done"]).tolist()]
    return frames


def _image_id_order(annotations: Annotations) -> tuple[bool, int | str | None]:
    """Return a sort key that puts ids that are numbers before those that are text."""
    return isinstance(annotations.image_id, str), annotations.image_id


def _frame_size(runs: Sequence[Run], frame: FrameRef) -> tuple[int, int]:
    run_index, index = frame
    width, height = runs[run_index].frames["size"][index].tolist()
    return width, height
