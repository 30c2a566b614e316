"""What a run writes for people and for the engines: the preview, the plot and the model."""

import io
import logging
from collections.abc import Sequence

import yaml
from matplotlib.figure import Figure

from jsk_dl_perception.files import write_atomically
from jsk_dl_perception.images.files import save_image
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.training.architecture import Architecture, Arrays
from jsk_dl_perception.training.checkpoints import History
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.preview import preview
from jsk_dl_perception.training.folder import RunFolder

_LOG = logging.getLogger(__name__)
_SHOWN = 5


def describe_data(folder: RunFolder, dataset: Dataset) -> None:
    """Say what was read and what is wrong with it, and write that down with a preview."""
    train = dataset.train
    val = dataset.val
    problems = dataset.problems
    report = folder.path / "label_check.txt"
    counts = zip(dataset.names, dataset.counts(train), dataset.counts(val), strict=True)
    classes = [f"{name}: {ours} and {theirs} objects" for name, ours, theirs in counts]
    title = f"{len(train)} images for training, and {len(val)} for validation ({dataset.split})"
    held = [f"validation: {example.path}" for example in val]
    text = "\n\n".join("\n".join(part) for part in ([title, *classes], dataset.cautions, problems, held) if part)
    write_atomically(report, f"{text}\n".encode(errors="backslashreplace"))
    save_image(folder.path / "preview.jpg", preview(dataset))
    _LOG.info("%s; %s", title, "; ".join(classes[:_SHOWN] + ["..."] * (len(classes) > _SHOWN)))
    for each in [*dataset.cautions, *problems[:_SHOWN]]:
        _LOG.warning("%s", each)
    more = f"{len(problems) - _SHOWN} more problems are in {report}; " * (len(problems) > _SHOWN)
    _LOG.info("%slook at the labels in %s", more, folder.path / "preview.jpg")


def plot(folder: RunFolder, journal: History, epochs: int) -> None:
    """The loss and the validation set's AP, by epoch."""
    figure = Figure(figsize=(8, 6))
    above, below = figure.subplots(2, sharex=True)
    above.plot(*([point[key] for point in journal.losses] for key in ("epoch", "loss")))
    above.set(ylabel="training loss", ylim=(0, None))
    for name in ("AP50", "AP"):
        below.plot(*([point[key] for point in journal.validations] for key in ("epoch", name)), marker=".", label=name)
    below.set(xlabel="epoch", ylabel="validation mAP", xlim=(0, max(epochs, journal.position["epoch"], 1)), ylim=(0, 1))
    below.legend()
    for axes in (above, below):
        axes.grid(alpha=0.3)
    figure.savefig(picture := io.BytesIO(), format="png")
    write_atomically(folder.path / "progress.png", picture.getvalue())


def export(folder: RunFolder, family: Architecture, arrays: Arrays, names: Sequence[str]) -> None:
    """The descriptor comes last, so that it never names a file that is not there yet."""
    model, files = family.export(arrays)
    files |= {".names": "".join(f"{name}\n" for name in names).encode()} if files else {}
    files[".onnx"] = as_portable(model, names).SerializeToString()
    form = {"size": list(model.canvas.size), "resize": model.canvas.resize}
    descriptor = {"weights": folder.model(".onnx").name, "input": form, "label_names": list(names)}
    files[".yaml"] = yaml.safe_dump(descriptor, allow_unicode=True, sort_keys=False, default_flow_style=None).encode()
    for suffix, data in files.items():
        write_atomically(folder.model(suffix), data)
