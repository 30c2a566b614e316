"""The examples of one folder or list: its images, joined to their labels and checked against them as `eval` does."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.datasets.labels.annotations import MAX_FILE_BYTES, Labels, Table
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.labels.text_rows import read_yolo
from jsk_dl_perception.datasets.labels.voc import CLASS_FOLDER, INSTANCE_FOLDER, instance_maps, read_instances, read_voc
from jsk_dl_perception.datasets.recordings import Recording, find_recordings
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.run import Run, RunBuilder
from jsk_dl_perception.evaluation.scoring.ground_truth import gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.files import read_text
from jsk_dl_perception.images.encodings import Pixels, decode_image
from jsk_dl_perception.images.files import IMAGE_SUFFIXES
from jsk_dl_perception.progress import with_progress

_VOC_IMAGES = "JPEGImages"
_VOC_ANNOTATIONS = "Annotations"
_LABEL_FILE_SUFFIXES = (".json", ".xml", ".yaml", ".yml")
_MAX_QUOTED_LENGTH = 200


@dataclass(frozen=True)
class Example:
    """One image with its ground truth."""

    path: Path
    size: tuple[int, int]
    #: The SHA-256 of the file.
    digest: bytes
    #: Rows of ANNOTATION_DTYPE, in pixels.
    objects: Table

    def read_pixels(self) -> Pixels:
        """Return the image as bgr8. Raises InputError if its file has gone or changed."""
        pixels, digest = _read_image(self.path)
        if digest != self.digest:
            raise InputError(f"{self.path} has changed since the run began; put it back, and go on with --resume")
        return pixels


@dataclass(frozen=True)
class LabelledImages:
    """Image files and labels that have not been checked against each other yet."""

    images: list[Path]
    labels: Labels
    #: Whether the labels may also be those of other images, as when a list selects from a larger set.
    is_subset: bool = False


class _ImageCheck(NamedTuple):
    """What reading an image file has shown. With a `problem`, it cannot be used."""

    size: tuple[int, int] = (0, 0)
    digest: bytes = b""
    problem: str | None = None


def find_labelled_images(
    path: Path, labels_path: str | None, class_names: Sequence[str] | None, dataset_type: str | None
) -> LabelledImages:
    """Find the images of a folder or a list, and read their labels. Raises InputError if either is missing.

    `class_names` name classes that are only numbered. `dataset_type` is `instance`, `bbox`, or None for either.
    """
    if not path.exists():
        raise InputError(f"{path}: no such folder or file")
    is_list = path.suffix.lower() == ".txt" and not path.is_dir()
    root: Path | None
    if not is_list:
        root = path.parent if path.name == _VOC_IMAGES else path
        images = _images_in_folder(path)
    elif path.parent.parent.name == "ImageSets":
        root = path.parents[2]
        images = _images_by_voc_id(path, root / _VOC_IMAGES)
    else:
        root = None
        images = [_find_listed_image(path, line) for line in _read_list(path)]
    images = list(dict.fromkeys(images))

    if labels_path:
        if not os.path.exists(labels_path):
            raise InputError(f"{labels_path}: no such file or folder")
        return LabelledImages(images, read_labels(LabelSource(Path(labels_path)), class_names), is_subset=True)
    if root is None:
        return LabelledImages(images, _read_labels_of_listed(path, images, class_names))
    labels = _read_labels_in_folder(root, images if is_list else None, class_names, dataset_type)
    return LabelledImages(images, labels, is_subset=is_list)


def check_examples(found: LabelledImages, unlabelled_is_empty: bool, threads: int) -> tuple[list[Example], list[str]]:
    """Read every image once, and return the examples that can be used and what is wrong with the others.

    An object's `class_id` indexes the labels' own names. Raises InputError if there is no example at all.
    """
    images = found.images
    checks = _check_images(images, threads)
    problems = [check.problem for check in checks if check.problem]
    if len(problems) == len(images):
        raise InputError(f"no image can be read: {problems[0]}")

    run = images_as_run(images, [check.size for check in checks])
    for index, check in enumerate(checks):
        if check.problem:
            run.skip(index, check.problem)
    ground_truth = gather_ground_truth([run], [found.labels], unlabelled_is_empty, if_unusable="the frame is left out")
    if not len(ground_truth.frames):
        raise InputError(f"{run.recording.path}: {why_nothing_is_labelled(ground_truth, [run])}")
    problems += ground_truth.problems
    if not found.is_subset:
        problems += [f"{title}: there is no such image" for title in ground_truth.unmatched]

    examples = {}
    for number, (_, index) in enumerate(ground_truth.frames.tolist()):
        check = checks[index]
        examples[index] = Example(images[index], check.size, check.digest, ground_truth.objects_in(number))
    for index, check in enumerate(checks):
        if index not in examples and not check.problem:
            problems.append(f"{images[index]} has no usable labels; left out (see --unlabelled-is-empty)")
    # A list's order, or that of a label file, must not change the run.
    return sorted(examples.values(), key=lambda example: example.path), problems


def images_as_run(paths: Sequence[Path], sizes: Sequence[tuple[int, int]], class_names: Sequence[str] = ()) -> Run:
    """Return the images as a run without detections, which is what evaluation joins labels to."""
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    builder = RunBuilder(Recording(folder, "images"), names=class_names)
    for path, size in zip(paths, sizes, strict=True):
        builder.append(None, tag=str(path.relative_to(folder)), size=size)
    return builder.build()


def _read_image(path: Path) -> tuple[Pixels, bytes]:
    """Return the image as bgr8, and the SHA-256 of its file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode_image(data, str(path)), hashlib.sha256(data).digest()


def _check_images(paths: Sequence[Path], threads: int) -> list[_ImageCheck]:
    pool = ThreadPoolExecutor(threads)
    try:
        return list(with_progress(pool.map(_check_image, paths), "checking", len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)


def _check_image(path: Path) -> _ImageCheck:
    try:
        pixels, digest = _read_image(path)
    except InputError as error:
        return _ImageCheck(problem=f"{error}; left out")
    return _ImageCheck((pixels.shape[1], pixels.shape[0]), digest)


def _images_in_folder(path: Path) -> list[Path]:
    if path.suffix.lower() in _LABEL_FILE_SUFFIXES and path.is_file():
        raise InputError(f"{path} is no folder of images; give that folder, and a COCO file as its --labels")
    folder = path / _VOC_IMAGES if (path / _VOC_IMAGES).is_dir() else path
    recording = find_recordings([str(folder)])[0]
    if recording.kind != "images":
        raise InputError(f"{path} is no folder or list of images; `jsk-dl extract` makes one of a bag or a video")
    return [image.path for image in recording.images]


def _read_list(path: Path) -> list[str]:
    """Return a list's lines without comments and quotes, and with Windows's backslashes as slashes."""
    lines = [line.strip().strip('"').replace("\\", "/") for line in read_text(path, MAX_FILE_BYTES).split("\n")]
    entries = [line for line in lines if line and not line.startswith("#")]
    if not entries:
        raise InputError(f"{path} lists no images")
    return entries


def _images_by_voc_id(list_path: Path, folder: Path) -> list[Path]:
    by_id = {str(image.relative_to(folder).with_suffix("")): image for image in _images_in_folder(folder)}
    image_ids = _read_list(list_path)
    if missing := [image_id for image_id in image_ids if image_id not in by_id]:
        first = missing[0][:_MAX_QUOTED_LENGTH]
        raise InputError(f"{list_path} lists {first!r}, but {folder} has no such image ({len(missing)} in all)")
    return [by_id[image_id] for image_id in image_ids]


def _find_listed_image(list_path: Path, line: str) -> Path:
    if line.lower().endswith(IMAGE_SUFFIXES):
        for candidate in _candidate_paths(list_path, line):
            if os.path.isfile(candidate):
                return Path(os.path.normpath(candidate))
    quoted = line[:_MAX_QUOTED_LENGTH]
    raise InputError(f"{list_path} lists {quoted!r}, which is no image file; give each image's path from that file")


def _candidate_paths(list_path: Path, line: str) -> Iterator[Path]:
    """Yield the files that a line of a list may mean, the likeliest first."""
    # As in obj.data, a path starts wherever Darknet was run.
    for folder in list_path.parents:
        yield folder / line
    # It may also be a path of another machine, of which only the end holds here.
    parts = [part for part in line.split("/") if part]
    for start in range(len(parts)):
        for folder in list_path.parents[:2]:
            yield folder.joinpath(*parts[start:])


def _yolo_labels_path(path: Path) -> Path:
    """Return the place of YOLO's labels that are kept apart: `labels` stands for the last folder of images."""
    parts = list(path.parts)
    if indices := [index for index, part in enumerate(parts) if part in ("images", _VOC_IMAGES)]:
        parts[indices[-1]] = "labels"
    return Path(*parts)


def _read_labels_of_listed(list_path: Path, images: Sequence[Path], class_names: Sequence[str] | None) -> Labels:
    """Read the YOLO text file of each image, which is beside it or in a folder `labels`."""
    files = []
    for image in images:
        beside = image.with_suffix(".txt")
        file = beside if os.path.isfile(beside) else _yolo_labels_path(beside)
        if os.path.isfile(file):
            files.append(file)
    if not files:
        raise InputError(f"no image of {list_path} has a .txt beside it, or in a folder `labels`; give --labels")
    return read_yolo(list_path.parent, files, class_names)


def _read_labels_in_folder(
    root: Path, listed_images: Sequence[Path] | None, class_names: Sequence[str] | None, dataset_type: str | None
) -> Labels:
    """Read the labels that a data set's folder holds, in whichever layout it has."""
    if dataset_type == "instance":
        if not instance_maps(root):
            raise InputError(
                f"{root} has no {INSTANCE_FOLDER}/ and {CLASS_FOLDER}/; for boxes, give --dataset-type bbox"
            )
        return read_instances(root, class_names)

    annotations = root / _VOC_ANNOTATIONS
    files = LabelSource(annotations).files if annotations.is_dir() else []
    if files and files[0].suffix.lower() == ".xml":
        # Another split's files stay unread, so that they decide nothing, not even the classes.
        stems = {path.stem for path in listed_images or files}
        return read_voc(annotations, [file for file in files if file.stem in stems], class_names)

    yolo_folder = _yolo_labels_path(root)
    source = LabelSource(yolo_folder if yolo_folder.is_dir() else root)
    if source.files == [root]:
        raise InputError(f"{root} holds no labels; name them with --labels, --val-labels or --test-labels")
    labels = read_labels(source, class_names)
    if dataset_type == "bbox" and labels.format == "instances":
        raise InputError(f"{root} has no {_VOC_ANNOTATIONS}/; for its instance maps, give --dataset-type instance")
    return labels
