"""The settings of a run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.names import BUILT_IN
from jsk_dl_perception.settings import DETECTOR, Setting, by_name, flag_name
from jsk_dl_perception.training.ssd.backbones import BACKBONES

SSD_SIDES = {"ssd300": 300, "ssd512": 512}
RANDOM = "random"
_DATA: dict[str, Any] = {"expected": "a folder or a list of images"}
_LABELS: dict[str, Any] = {"expected": "COCO JSON, or a folder of VOC XML or YOLO text"}


GROUPS = {
    "model": by_name(
        Setting("model", "text", "ssd300", "What to train.", expected="ssd300, ssd512, or Darknet's .cfg or .weights"),
        Setting(
            "weights",
            "text",
            None,
            "What to start from. Unset: resnet18 for SSD, and the .weights beside a cfg.",
            expected=f"{', '.join(BACKBONES)} or a ResNet's .safetensors; Darknet's weights or random; or a checkpoint",
        ),
    ),
    "data": by_name(
        Setting("labels", "text", None, "The labels of DATA. Unset: those in its folder.", **_LABELS),
        Setting("val", "text", None, "The set that chooses the best model. Unset: a fifth of DATA.", **_DATA),
        Setting("val_labels", "text", None, "The labels of that set.", **_LABELS),
        Setting("test", "text", None, "A set on which the best model is scored once, at the end.", **_DATA),
        Setting("test_labels", "text", None, "The labels of that set.", **_LABELS),
        Setting(
            "dataset_type",
            "text",
            None,
            "Which labels to read, where a folder has both instance maps and boxes. Unset: the boxes.",
            pattern="instance|bbox",
            expected="instance or bbox",
        ),
        Setting("truth_names", "names", None, "Names for classes that are numbered.", expected="a list or a file"),
        Setting("class_map", "text", None, "Rename or merge classes.", expected="pairs such as van=car,bus=car"),
        Setting("unlabelled_is_empty", "bool", False, "An image without labels has no objects."),
    ),
    "schedule": by_name(
        Setting("max_epoch", "int", 100, "How often each image is seen.", limits=(0, 100_000)),
        Setting("batch_size", "int", 16, "The images of one step.", limits=(1, 4096)),
        Setting("learning_rate", "float", 0.001, "AdamW's rate at its peak.", limits=(1e-9, 1000)),
        Setting("flip", "bool", True, "Mirror half of the images. False suits classes that tell left from right."),
        Setting("seed", "int", 0, "Settles new weights, the order and the augmentation.", limits=(0, 999_999)),
        Setting("checkpoint_every", "int", 1000, "Keep a checkpoint after so many steps.", limits=(1, 1e9)),
    ),
    "device": by_name(
        *(DETECTOR[name] for name in ("device", "cpu_fallback", "precision")),
        replace(DETECTOR["use_cudnn"], description="False trains in FP32 on PyTorch's own CUDA kernels."),
        replace(
            DETECTOR["cpu_threads"],
            description="The most threads or loaders. Unset: the cores, up to 16.",
        ),
    ),
}
SETTINGS = by_name(
    Setting("data", "text", None, "The training set.", expected="a folder, a list of images or obj.data"),
    *(setting for group in GROUPS.values() for setting in group.values()),
)
# These made the weights that a checkpoint holds. The data is compared by its content, so it may move.
_FIXED = ("model", "weights", "seed")
_PATHS = ("data", "labels", "val", "val_labels", "test", "test_labels")


@dataclass(frozen=True)
class TrainingConfig:
    """A value for each of SETTINGS. Paths are absolute."""

    data: str
    model: str
    weights: str | None
    labels: str | None
    val: str | None
    val_labels: str | None
    test: str | None
    test_labels: str | None
    dataset_type: str | None
    truth_names: str | list[str] | None
    class_map: str | None
    unlabelled_is_empty: bool
    max_epoch: int
    batch_size: int
    learning_rate: float
    flip: bool
    seed: int
    checkpoint_every: int
    device: str
    cpu_fallback: bool
    precision: str
    use_cudnn: bool
    cpu_threads: int | None

    @property
    def threads(self) -> int:
        """The most threads, and the most processes that load images."""
        return self.cpu_threads or min(len(os.sched_getaffinity(0)), 16)


def make_config(
    given: Mapping[str, Any], saved: Mapping[str, Any] | None, defaults: Mapping[str, Any]
) -> TrainingConfig:
    """What is given wins over what a checkpoint has saved, and that over the defaults."""
    values = {name: _parse(name, given[name]) for name in SETTINGS if given.get(name) not in (None, "")}
    for name in _FIXED:
        if saved and name in values and os.path.basename(str(values[name])) != os.path.basename(str(saved.get(name))):
            had = "unset" if saved.get(name) is None else saved[name]
            raise InputError(
                f"the run has {flag_name(name)} {had}, which --resume cannot change; "
                "to go on from its weights, give its checkpoint as --weights of a new run"
            )
    earlier = saved or defaults
    recipe = TrainingConfig(**{name: SETTINGS[name].parse(earlier.get(name)) for name in SETTINGS} | values)
    if not recipe.data:
        raise InputError("give the data set to train on, or --resume with the folder of a run that has a checkpoint")
    if recipe.test_labels and not recipe.test:
        raise InputError("--test-labels needs --test, which has the images")
    return recipe


def _parse(name: str, given: object) -> Any:
    value = replace(SETTINGS[name], name=flag_name(name)).parse(given)
    words = {"model": SSD_SIDES, "weights": (*BACKBONES, RANDOM), "truth_names": BUILT_IN}
    is_path = isinstance(value, str) and (name in _PATHS or value not in words.get(name, [value]))
    return str(expand_path(value)) if is_path else value
