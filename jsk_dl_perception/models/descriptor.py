"""The descriptor, which says what a model's file cannot say about itself, and its merge with what the file does say."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Final, Literal, TypeVar

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path, read_yaml
from jsk_dl_perception.images.preprocess import RESIZE_MODES
from jsk_dl_perception.models.limits import MAX_CLASSES, MAX_INPUT_SIDE
from jsk_dl_perception.models.names import BUILT_IN_NAMES, CHAINER_RCNN_HEADS, COCO_KEYPOINT_NAMES, parse_name_list

#: The values of `head`. They are listed here since a client checks a descriptor without loading the heads' code.
HEAD_NAMES = (
    *("yolov5", "yolov8", "yolox", "yolox_decoded", "finished", "ssd", "tflite_ssd", "tf_detection_api"),
    *("torchvision", "detr", "rt_detr", "jsk_dl", "darknet", "caffe_ssd", "chainercv_ssd", "owlvit"),
    *("yolov5_seg", "yolov8_seg", "yolov8_pose", "yolov8_obb", "finished_seg", "finished_pose", "finished_obb"),
    *CHAINER_RCNN_HEADS,
)
DEFAULT_PAD = 114
#: Where a fact about a model comes from.
Origin = Literal["descriptor", "file", "assumption"]
DESCRIPTOR: Final = "descriptor"
FILE: Final = "file"
ASSUMPTION: Final = "assumption"
_Value = TypeVar("_Value")
_MAX_ANCHOR_VALUES = 32
_MAX_PROPOSALS = 2000


@dataclass(frozen=True)
class InputSpec:
    """How pixels reach the network, which gets `(pixel - mean) / std`. None leaves a choice to the importer.

    The fields' names are a descriptor's keys, and go into the names of eval's checkpoints.
    """

    #: Width and height.
    size: tuple[int, int] | None = None
    channels: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: str | None = None
    pad: int | None = None

    @property
    def channel_count(self) -> int:
        """The number of channels that the network takes."""
        return 1 if self.channels == "grey" else 3

    @property
    def normalises(self) -> bool:
        """Whether the mean or the std changes the pixels."""
        return any(self.mean or ()) or any(value != 1 for value in self.std or ())

    def with_defaults(self, defaults: "InputSpec") -> "InputSpec":
        """Return these values, with the defaults in place of None."""
        return replace(defaults, **{key: value for key, value in vars(self).items() if value is not None})


_DEFAULT_INPUT = InputSpec(channels="rgb", mean=(0, 0, 0), std=(1, 1, 1), resize="stretch", pad=DEFAULT_PAD)


@dataclass(frozen=True)
class RcnnSpec:
    """What the snapshot of one of Chainer's R-CNNs does not show. None leaves a choice to the importer."""

    anchor_scales: tuple[float, ...] | None = None
    anchor_ratios: tuple[float, ...] | None = None
    roi_size: int | None = None
    proposals: int | None = None


@dataclass(frozen=True)
class Descriptor:
    """A model's files, by absolute path, and what the user has said about them. The fields' names are its keys."""

    weights: str
    config: str | None = None
    input: InputSpec = InputSpec()
    head: str | None = None
    label_names: str | list[str] | None = None
    class_count: int | None = None
    keypoint_names: tuple[str, ...] | None = None
    rcnn: RcnnSpec = RcnnSpec()

    @property
    def files(self) -> list[Path]:
        """The weights, and the config if there is one."""
        return [Path(name) for name in (self.weights, self.config) if name]


@dataclass(frozen=True)
class Provenance:
    """The head and the input that a model is taken to have, and where each of these facts comes from."""

    head: str
    #: No field is None.
    input: InputSpec
    #: For `head`, `nms_thresh`, each field of `input`, and as `rcnn.KEY` each field of `rcnn` that is set.
    origins: dict[str, Origin]
    #: A warning about an assumption that is often wrong.
    caution: str = ""
    rcnn: RcnnSpec = RcnnSpec()

    def with_nms_from_file(self) -> "Provenance":
        """Return a copy which records that the file decides `nms_thresh`."""
        return replace(self, origins={**self.origins, "nms_thresh": FILE})


def resolve_input(
    descriptor: Descriptor, head: str, in_file: InputSpec, assumed: InputSpec, *, any_size: bool = False
) -> Provenance:
    """Merge what is known of a model's input: the descriptor wins over the file, and the file over assumptions.

    `any_size` says that the model is right at every input size. Raises InputError if the descriptor cannot hold.
    """
    if descriptor.head not in (None, head):
        raise InputError(f"a file of this format has the head {head}, not {descriptor.head}")
    spec = descriptor.input.with_defaults(in_file).with_defaults(assumed).with_defaults(_DEFAULT_INPUT)
    if spec.channel_count != in_file.channel_count:
        kind = "grey" if in_file.channel_count == 1 else "colour"
        raise InputError(f"it takes a {kind} image, but input.channels is {spec.channels}")
    if spec.resize == "short_side" and not any_size:
        raise InputError(f"input.resize short_side gives each frame its own size, which this {head} cannot follow")
    origins: dict[str, Origin] = {"head": DESCRIPTOR if descriptor.head else FILE, "nms_thresh": ASSUMPTION}
    for key in vars(spec):
        if getattr(descriptor.input, key) is not None:
            origins[key] = DESCRIPTOR
        elif getattr(in_file, key) is not None:
            origins[key] = FILE
        else:
            origins[key] = ASSUMPTION
    return Provenance(head, spec, origins)


def read_descriptor(path: Path) -> Descriptor:
    """Read and check a descriptor file. Raises InputError, which names it."""
    content = read_yaml(path)
    try:
        return parse_descriptor(content, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_descriptor(content: object, base: Path) -> Descriptor:
    """Check a descriptor's keys and values. Relative paths start at `base`. Raises InputError."""

    def parse_path(value: Any) -> str:
        return str(expand_path(value, base))

    def parse_names(value: Any) -> str | list[str]:
        if isinstance(value, str):
            return value if value in BUILT_IN_NAMES else parse_path(value)
        return parse_name_list(value, "label_names")

    def parse_keypoint_names(value: Any) -> tuple[str, ...]:
        return tuple(COCO_KEYPOINT_NAMES if value == "coco" else parse_name_list(value, "keypoint_names"))

    section = _Section(content, Descriptor)
    weights = section.parse("weights", parse_path, "a path")
    if weights is None:
        raise InputError("the key 'weights' is missing; it names the model's file")
    return Descriptor(
        weights=weights,
        config=section.parse("config", parse_path, "a path"),
        head=section.choice("head", HEAD_NAMES),
        label_names=section.parse("label_names", parse_names, "a list, a file, coco, coco91 or voc"),
        class_count=section.parse(
            "class_count", partial(_integer, low=1, high=MAX_CLASSES), f"from 1 to {MAX_CLASSES}"
        ),
        keypoint_names=section.parse("keypoint_names", parse_keypoint_names, "a list or coco"),
        input=parse_input(section.values.get("input", {})),
        rcnn=_parse_rcnn(section.values.get("rcnn", {})),
    )


def parse_input(content: object) -> InputSpec:
    """Check the keys and values of a descriptor's `input`. Raises InputError."""
    section = _Section(content, InputSpec, prefix="input.")
    return InputSpec(
        size=section.parse("size", _size, f"[width, height], each from 1 to {MAX_INPUT_SIDE}"),
        channels=section.choice("channels", ("rgb", "bgr", "grey")),
        mean=section.parse("mean", _channel_values, "one number or three"),
        std=section.parse("std", partial(_channel_values, above=0), "one number or three, above 0"),
        resize=section.choice("resize", RESIZE_MODES),
        pad=section.parse("pad", partial(_integer, low=0, high=255), "a whole number from 0 to 255"),
    )


def _parse_rcnn(content: object) -> RcnnSpec:
    section = _Section(content, RcnnSpec, prefix="rcnn.")
    anchor_values = f"up to {_MAX_ANCHOR_VALUES} numbers, each above 0 and at most {MAX_INPUT_SIDE}"
    return RcnnSpec(
        anchor_scales=section.parse("anchor_scales", _anchor_values, anchor_values),
        anchor_ratios=section.parse("anchor_ratios", _anchor_values, anchor_values),
        roi_size=section.parse("roi_size", _roi_size, "7 or 14"),
        proposals=section.parse(
            "proposals", partial(_integer, low=1, high=_MAX_PROPOSALS), f"from 1 to {_MAX_PROPOSALS}"
        ),
    )


class _Section:
    """One map of a descriptor, whose keys must be the fields of a dataclass. Messages put `prefix` before a key."""

    def __init__(self, content: object, record: type, prefix: str = "") -> None:
        known = [field.name for field in fields(record)]
        if not isinstance(content, dict):
            raise InputError(f"{prefix.rstrip('.') or 'a descriptor'} must be a map with keys from {', '.join(known)}")
        for key in content:
            if key not in known:
                suggestion = did_you_mean(key[:99], known)
                raise InputError(f"unknown key {prefix + key!r}{suggestion}; known are {', '.join(known)}")
        # `read_yaml` leaves YAML's spellings of null as text.
        self.values = {key: value for key, value in content.items() if value not in (None, "", "null", "~", [])}
        self._prefix = prefix

    def parse(self, key: str, convert: Callable[[Any], _Value], expected: str) -> _Value | None:
        """Return a key's converted value, or None without the key. `expected` describes a good value."""
        if key not in self.values:
            return None
        try:
            return convert(self.values[key])
        except InputError:
            raise
        except (OverflowError, TypeError, ValueError):
            raise InputError(f"{self._prefix}{key} must be {expected}, not {self.values[key]!r}") from None

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        """Return the choice that a key names in either case, or None without the key."""

        def convert(value: Any) -> str:
            word = str(value).lower()
            if word not in choices:
                raise ValueError
            return word

        return self.parse(key, convert, f"one of {', '.join(choices)}")


def _integer(value: Any, low: int, high: int) -> int:
    if not low <= int(value) <= high:
        raise ValueError
    return int(value)


def _size(value: Any) -> tuple[int, int]:
    width, height = _as_list(value, 2)
    return _integer(width, 1, MAX_INPUT_SIDE), _integer(height, 1, MAX_INPUT_SIDE)


def _channel_values(value: Any, above: float = -math.inf) -> tuple[float, ...]:
    numbers = tuple(map(float, _as_list(value, 3)))
    if len(numbers) != 3 or not all(above < number < math.inf for number in numbers):
        raise ValueError
    return numbers


def _anchor_values(value: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, _as_list(value, 1)))
    if len(numbers) > _MAX_ANCHOR_VALUES or not all(0 < number <= MAX_INPUT_SIDE for number in numbers):
        raise ValueError
    return numbers


def _roi_size(value: Any) -> int:
    if int(value) not in (7, 14):
        raise ValueError
    return int(value)


def _as_list(value: Any, count: int) -> list[Any]:
    """Return a list as it is, and a single value `count` times."""
    return list(value) if isinstance(value, list | tuple) else [value] * count
