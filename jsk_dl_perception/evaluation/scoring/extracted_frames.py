"""Joining the labels in a folder of `jsk-dl extract` to frames by its manifest, since recordings may share names."""

from collections.abc import Sequence
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import Annotations
from jsk_dl_perception.datasets.labels.manifest import ExtractedImage, Manifest
from jsk_dl_perception.datasets.recordings import fingerprint
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.file_names import FrameRef, Joined, is_renamed, join_by_name


def join_by_manifest(
    labelled: Sequence[Annotations], manifest: Manifest, runs: Sequence[Run], problems: list[str]
) -> Joined:
    """Join each image's labels to the frame that it was taken from, and the rest by name.

    An image is never joined by name to a frame of another recording that the manifest knows.
    """
    images = [manifest.find(annotations.path or "") for annotations in labelled]
    traced = {number: image for number, image in enumerate(images) if image and image.source}
    joined: Joined = {}
    of_known_streams = set[FrameRef]()
    of_known_folders = set[FrameRef]()
    for run_index, run in enumerate(runs):
        frames = [(run_index, index) for index in range(len(run.frames))]
        if run.recording.kind == "images":
            found = _find_image_files(traced, run)
            path = run.recording.path
            of_known_folders.update(
                each for each in frames if str((path / run.tag(each[1])).parent) in manifest.sources
            )
        else:
            source = fingerprint(run.recording.frame_files, run.topic)
            own = {number: image.frame for number, image in traced.items() if image.source == source}
            found = {number: frame for number, frame in own.items() if isinstance(frame, int)}
            if source in manifest.sources:
                of_known_streams.update(frames)
        # Two label files may be for one image, and a frame gets only one.
        numbers = {index: number for number, index in found.items() if number not in joined}
        joined |= {number: frames[index] for index, number in numbers.items() if 0 <= index < len(frames)}

    untraced = {number: image for number, image in enumerate(images) if number not in traced}
    found_in_folder = {number for number, image in untraced.items() if image and not is_renamed(image.image)}
    groups: list[tuple[list[int], set[FrameRef]]] = [
        ([number for number in traced if number not in joined], of_known_streams | of_known_folders),
        # `extract` has compared these with the frames of their names in the bags and videos that it read.
        (sorted(found_in_folder), of_known_streams),
        (sorted(untraced.keys() - found_in_folder), set()),
    ]
    for group, excluded in groups:
        if group:
            members = [labelled[number] for number in group]
            by_name = join_by_name(members, runs, problems, excluded.union(joined.values()))
            joined |= {group[position]: frame for position, frame in by_name.items()}
    return joined


def _find_image_files(traced: dict[int, ExtractedImage], run: Run) -> dict[int, int]:
    """Return the index in a run of image files of each image that was taken from there, or from a copy."""
    folder = run.recording.path
    indices = {folder / run.tag(index): index for index in range(len(run.frames))}
    by_path = {}
    by_content = {}
    for number, image in traced.items():
        original = Path(image.recording, str(image.frame))
        if original in indices:
            by_path[indices[original]] = number
        for path in (original, folder / str(image.frame)):
            if path in indices and fingerprint([path]) == image.source:
                by_content[indices[path]] = number
                break
    # A file may have been replaced, and extracted again.
    return {number: index for index, number in (by_path | by_content).items()}
