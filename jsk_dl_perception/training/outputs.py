"""What a run writes for people and for the engines: the label check with its preview, the plot, and the model."""

import io
import logging
from collections.abc import Sequence

import yaml
from matplotlib.figure import Figure

from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.images.files import save_image
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.training.architectures.base import Architecture
from jsk_dl_perception.training.checkpoints import Arrays, History
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.preview import draw_preview
from jsk_dl_perception.training.run_folder import RunFolder

_LOG = logging.getLogger(__name__)
# The log shows so many classes and problems. The file has all.
_MAX_LOGGED = 5


def write_label_check(folder: RunFolder, dataset: Dataset) -> None:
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
    save_image(preview_path, draw_preview(dataset))

    logged_classes = classes if len(classes) <= _MAX_LOGGED else [*classes[:_MAX_LOGGED], "..."]
    _LOG.info("%s; %s", title, "; ".join(logged_classes))
    for warning in (*dataset.warnings, *dataset.problems[:_MAX_LOGGED]):
        _LOG.warning("%s", warning)
    unlogged = len(dataset.problems) - _MAX_LOGGED
    more = f"{unlogged} more problems are in {report_path}; " if unlogged > 0 else ""
    _LOG.info("%slook at the labels in %s", more, preview_path)


def plot_progress(folder: RunFolder, history: History, max_epoch: int) -> None:
    """Write a plot of the loss and the validation set's AP by epoch."""
    figure = Figure(figsize=(8, 6))
    loss_axes, ap_axes = figure.subplots(2, sharex=True)
    loss_axes.plot([point["epoch"] for point in history.losses], [point["loss"] for point in history.losses])
    loss_axes.set(ylabel="training loss", ylim=(0, None))
    epochs = [point["epoch"] for point in history.validations]
    ap_axes.plot(epochs, [point["AP50"] for point in history.validations], marker=".", label="AP50")
    ap_axes.plot(epochs, [point["AP"] for point in history.validations], marker=".", label="AP")
    ap_axes.set(xlabel="epoch", ylabel="validation mAP", xlim=(0, max(max_epoch, history.epoch, 1)), ylim=(0, 1))
    ap_axes.legend()
    for axes in (loss_axes, ap_axes):
        axes.grid(alpha=0.3)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    write_atomically(folder.path / "progress.png", png.getvalue())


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
