"""`GroundTruth`: annotations joined to the frames that they label, by stamp, frame number or file name.

What is in doubt is left unjoined, and reported.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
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
from jsk_dl_perception.evaluation.scoring.extracted_frames import join_by_manifest
from jsk_dl_perception.evaluation.scoring.file_names import FrameRef, Joined, join_by_name
from jsk_dl_perception.evaluation.scoring.frame_numbers import join_by_number


def join_to_frames(labels: Labels, runs: Sequence[Run], problems: list[str]) -> Joined:
    """Find the frame of each of the labels' annotations. No frame gets two. Doubts are added to `problems`.

    Raises InputError if labels that count frames are given for several runs.
    """
    if not labels.frames or labels.frames[0].stamp is not None:
        return _join_by_header(labels, runs, problems)
    if labels.frames[0].index is None:
        if labels.manifest:
            return join_by_manifest(labels.frames, labels.manifest, runs, problems)
        return join_by_name(labels.frames, runs, problems)
    if len(runs) > 1:
        raise InputError(f"{labels.origin} counts frames, so it is for one source; give --labels once for each")
    return {number: (0, index) for number, index in join_by_number(labels, runs[0], problems).items()}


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
        for index, stamp in enumerate(run.frames["stamp"]):
            frames = frames_by_key.get(key(int(stamp), run.tag(index)))
            if frames is not None:
                frames.append((run_index, index))
    joined: Joined = {}
    for numbers, frames in zip(numbers_by_key.values(), frames_by_key.values(), strict=True):
        # Frames that share a stamp are told apart by their order, which is safe only if each has annotations.
        if len(frames) in (1, len(numbers)):
            joined.update(zip(numbers, frames, strict=False))
    return joined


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
    #: The numbers of the frames whose labels a model made, and nobody has corrected.
    model_labelled: set[int] = field(default_factory=set)
    #: How many objects were made difficult because they lie outside `roi` or on `ignore_mask`.
    out_of_view: int = 0
    #: The different lists of keypoints' names, and of their sigmas, that the label sources give.
    keypoint_names: list[tuple[str, ...]] = field(default_factory=list)
    keypoint_sigmas: list[tuple[float, ...]] = field(default_factory=list)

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
    clip: bool = True,
) -> GroundTruth:
    """Join labels to the runs' frames, and check their objects. Skipped frames are left out.

    `labels` has one entry for each run, and several runs may share one. What is missing from a bag of labels is added
    to its runs' losses. `if_unusable` ends the problem that is reported for a frame whose annotations do not fit it.
    Without `clip`, a box that reaches outside its frame stays as it was labelled.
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
    # This is an upper bound, since some objects may be left out.
    table = np.zeros(sum(len(each.annotations.objects) for each in labelled.values()), ANNOTATION_DTYPE)
    end = 0
    for frame in frames:
        if frame in labelled:
            annotations, source = labelled[frame]
            run_index, index = frame
            try:
                objects = check_annotations(annotations, source, runs[run_index].frame_size(index), problems, clip)
            except InputError as error:
                problems.append(f"{error}; {if_unusable}")
                continue
            objects["class_id"] = class_ids[id(source)][objects["class_id"]]
            table[end : end + len(objects)] = objects
            end += len(objects)
        kept.append(frame)
        ends.append(end)

    ground_truth = GroundTruth(
        frames=np.array(kept, np.int64).reshape(-1, 2),
        ends=np.array(ends, np.int64),
        objects=table[:end],
        names=names,
        unmatched=unmatched,
        problems=problems,
        model_labelled={
            number
            for number, frame in enumerate(kept)
            if frame in labelled and labelled[frame].annotations.is_model_labelled
        },
        keypoint_names=list(dict.fromkeys(tuple(each.keypoint_names) for each in sources if each.keypoint_names)),
        keypoint_sigmas=list(dict.fromkeys(tuple(each.keypoint_sigmas) for each in sources if each.keypoint_sigmas)),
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
