"""What a run writes for people and for the engines: the label check with its preview, the plot, and the model."""

import io
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import yaml
from matplotlib.figure import Figure
from pycocotools import mask as coco_masks

from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.datasets.labels.segmentations import to_rle
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.files import save_image
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas, preprocess
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.training.architectures.base import Architecture
from jsk_dl_perception.training.checkpoints import Arrays, History
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.examples import Example
from jsk_dl_perception.training.run_folder import RunFolder
from jsk_dl_perception.writing import write_atomically

_TILE = Canvas((480, 360), "bgr", "letterbox", 32)
_COLUMNS = 4
_MAX_TILES = 16
_CAPTION_HEIGHT = 24
_CAPTION_LENGTH = 52
# The left end of the text's baseline, in the caption.
_CAPTION_ORIGIN = (4, 16)
_FONT_SCALE = 0.45
_WHITE = (255, 255, 255)

_LOG = logging.getLogger(__name__)
# The log shows so many classes and problems. The file has all.
_MAX_LOGGED = 5
# On a GPU, a small set's validations follow each other within a second or two, and a plot takes a tenth.
_MIN_PLOT_SECONDS = 10.0


def draw_preview(dataset: Dataset, with_masks: bool = False) -> Pixels:
    """Return the mosaic as bgr8."""
    tiles = [_draw_tile(example, dataset.class_names, with_masks) for example in _choose_examples(dataset)]
    while len(tiles) % _COLUMNS:
        tiles.append(np.full_like(tiles[0], _TILE.pad))
    return np.vstack([np.hstack(tiles[start : start + _COLUMNS]) for start in range(0, len(tiles), _COLUMNS)])


def _choose_examples(dataset: Dataset) -> list[Example]:
    """Return an example of every class while there is room, the rarest first, and then others spread over the set."""
    examples = dataset.train
    counts = dataset.class_counts(examples)
    index_by_class: dict[int, int] = {}
    for index, example in enumerate(examples):
        index_by_class |= dict.fromkeys(example.objects["class_id"].tolist(), index)
    rarest_first = [index_by_class[class_id] for class_id in sorted(index_by_class, key=counts.__getitem__)]
    spread = np.linspace(0, len(examples) - 1, _MAX_TILES).astype(int).tolist()
    indices = list(dict.fromkeys(rarest_first + spread))
    return [examples[index] for index in indices[:_MAX_TILES]]


def _draw_tile(example: Example, class_names: list[str], with_masks: bool) -> Pixels:
    objects = example.objects
    transform = fit_to_canvas(example.size, _TILE)
    boxes = objects["box"] * np.tile(transform.scale, 2) + np.tile(transform.offset, 2)
    labels = []
    for row in objects:
        name = class_names[row["class_id"]]
        labels.append(name if row["kind"] == NORMAL else f"{name} (ignored)")
    labelled = Detections(boxes.astype(np.float32), objects["score"], objects["class_id"].astype(np.int32), labels)
    if with_masks:
        labelled = replace(labelled, packed_masks=_masks_on_tile(example))
    pixels = preprocess(Frame(example.read_pixels(), "bgr8"), _TILE)
    return np.vstack([draw_detections(Frame(pixels, "bgr8"), labelled, scores=False), _draw_caption(example.path.name)])


def _masks_on_tile(example: Example) -> PackedMasks:
    """Return the objects' masks at the size of a tile. That of an object without one is empty."""
    transform = fit_to_canvas(example.size, _TILE)
    left, top = transform.offset
    crops = []
    for segmentation in example.objects["segmentation"]:
        crop = np.zeros((0, 0), np.bool_)
        if segmentation is not None:
            # Transposed, since pycocotools gives it column by column.
            columns = coco_masks.decode(to_rle(segmentation, example.size)).T
            crop = cv2.resize(columns, transform.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT).T > 0
        crops.append((left, top, crop))
    return PackedMasks.from_crops(_TILE.size, crops)


def _draw_caption(file_name: str) -> Pixels:
    caption = np.full((_CAPTION_HEIGHT, _TILE.size[0], 3), _TILE.pad, np.uint8)
    # OpenCV's fonts have only ASCII.
    text = file_name.encode("ascii", "replace").decode()[-_CAPTION_LENGTH:]
    cv2.putText(caption, text, _CAPTION_ORIGIN, cv2.FONT_HERSHEY_SIMPLEX, _FONT_SCALE, _WHITE, lineType=cv2.LINE_AA)
    return caption


def write_label_check(folder: RunFolder, dataset: Dataset, with_masks: bool = False) -> None:
    """Log what was read and what is wrong with it, and write that down with a preview of the labels."""
    report_path = folder.path / "label_check.txt"
    preview_path = folder.path / "preview.jpg"
    title = f"{len(dataset.train)} images for training, and {len(dataset.val)} for validation ({dataset.val_origin})"
    counts = zip(
        dataset.class_names, dataset.class_counts(dataset.train), dataset.class_counts(dataset.val), strict=True
    )
    classes = [f"{name}: {in_train} and {in_val} objects" for name, in_train, in_val in counts]
    val_images = [f"validation: {example.path}" for example in dataset.val]
    sections = ([title, *classes], dataset.warnings, dataset.problems, val_images)
    text = "\n\n".join("\n".join(lines) for lines in sections if lines)
    write_atomically(report_path, f"{text}\n".encode(errors="backslashreplace"))
    save_image(preview_path, draw_preview(dataset, with_masks))

    logged_classes = classes if len(classes) <= _MAX_LOGGED else [*classes[:_MAX_LOGGED], "..."]
    _LOG.info("%s; %s", title, "; ".join(logged_classes))
    for warning in (*dataset.warnings, *dataset.problems[:_MAX_LOGGED]):
        _LOG.warning("%s", warning)
    unlogged = len(dataset.problems) - _MAX_LOGGED
    more = f"{unlogged} more problems are in {report_path}; " if unlogged > 0 else ""
    _LOG.info("%slook at the labels in %s", more, preview_path)


def plot_progress(folder: RunFolder, history: History, max_epoch: int, note: str | None = None) -> None:
    """Write a plot of the loss and the validation set's AP by epoch, unless the run goes on and has a recent one."""
    path = folder.path / "progress.png"
    if not history.is_done(max_epoch) and _is_recent(path):
        return
    figure = Figure(figsize=(8, 6))
    loss_axes, ap_axes = figure.subplots(2, sharex=True)
    loss_axes.plot([point["epoch"] for point in history.losses], [point["loss"] for point in history.losses])
    loss_axes.set(ylabel="training loss", ylim=(0, None))
    epochs = [point["epoch"] for point in history.validations]
    ap_axes.plot(epochs, [point["AP50"] for point in history.validations], marker=".", label="AP50")
    ap_axes.plot(epochs, [point["AP"] for point in history.validations], marker=".", label="AP")
    if masked := [point for point in history.validations if "masks" in point]:
        mask_aps = [point["masks"]["AP"] for point in masked]
        ap_axes.plot([point["epoch"] for point in masked], mask_aps, marker=".", label="mask AP")
    ap_axes.set(xlabel="epoch", ylabel="validation mAP", xlim=(0, max(max_epoch, history.epoch, 1)), ylim=(0, 1))
    if note:
        ap_axes.set_title(note, fontsize="medium")
    ap_axes.legend()
    for axes in (loss_axes, ap_axes):
        axes.grid(alpha=0.3)
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Description": note})
    write_atomically(path, png.getvalue())


def _is_recent(path: Path) -> bool:
    try:
        # A file server's clock may be ahead.
        return abs(time.time() - path.stat().st_mtime) < _MIN_PLOT_SECONDS
    except OSError:
        return False


def export_model(folder: RunFolder, architecture: Architecture, weights: Arrays, class_names: Sequence[str]) -> None:
    """Write the model as ONNX with a descriptor, and in the architecture's own format if it has one."""
    model, files = architecture.export(weights)
    if files:
        files[".names"] = "".join(f"{name}\n" for name in class_names).encode()
    files[".onnx"] = as_portable(model, class_names).SerializeToString()
    descriptor = {
        "weights": folder.model(".onnx").name,
        "input": {"size": list(model.canvas.size), "resize": model.canvas.resize},
        "label_names": list(class_names),
    }
    # The descriptor comes last, so that it never names a file that is not there yet.
    files[".yaml"] = yaml.safe_dump(descriptor, allow_unicode=True, sort_keys=False, default_flow_style=None).encode()
    for suffix, data in files.items():
        write_atomically(folder.model(suffix), data)
