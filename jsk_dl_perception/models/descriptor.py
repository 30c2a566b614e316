"""The descriptor: what a model's file cannot say about itself."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path, read_yaml
from jsk_dl_perception.images.preprocess import RESIZE_MODES
from jsk_dl_perception.models.limits import MAX_CLASSES, MAX_INPUT_SIDE
from jsk_dl_perception.models.names import BUILT_IN_NAMES, listed

HEADS = (
    *("yolov5", "yolov8", "yolox", "yolox_decoded", "finished", "ssd", "tflite_ssd", "tf_detection_api"),
    *("torchvision", "detr", "rt_detr", "jsk_dl", "darknet", "caffe_ssd", "chainercv_ssd"),
)


@dataclass(frozen=True)
class InputSpec:
    """How pixels reach the network, which gets `(pixel - mean) / std`. None leaves a choice to the importer."""

    size: tuple[int, int] | None = None
    channels: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: str | None = None
    pad: int | None = None

    @property
    def depth(self) -> int:
        """The number of channels that the network takes."""
        return 1 if self.channels == "grey" else 3

    def over(self, defaults: "InputSpec") -> "InputSpec":
        """These values, with the defaults in the gaps."""
        return replace(defaults, **{key: value for key, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Descriptor:
    """A model's files, by absolute path, and what the user has said about them."""

    weights: str
    config: str | None = None
    input: InputSpec = InputSpec()
    head: str | None = None
    label_names: str | list[str] | None = None
    class_count: int | None = None

    @property
    def files(self) -> list[Path]:
        """The weights, and the config if there is one."""
        return [Path(name) for name in (self.weights, self.config) if name]


def read_descriptor(path: Path) -> Descriptor:
    """Read and check a descriptor file."""
    content = read_yaml(path)
    try:
        return parse_descriptor(content, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_descriptor(content: object, base: Path) -> Descriptor:
    """Check a descriptor's keys and values. Relative paths start at `base`."""

    def file(value: Any) -> str:
        return str(expand_path(value, base))

    def names(value: Any) -> str | list[str]:
        if isinstance(value, str):
            return value if value in BUILT_IN_NAMES else file(value)
        return listed(value, "label_names")

    top = _section(content, Descriptor, "")
    inner = _section(top.get("input", {}), InputSpec, "input.")
    if "weights" not in top:
        raise InputError("the key 'weights' is missing; it names the model's file")
    return Descriptor(
        weights=_read(top, "weights", file, "a path"),
        config=_read(top, "config", file, "a path"),
        head=_choice(top, "head", HEADS),
        label_names=_read(top, "label_names", names, "a list, a file, coco, coco91 or voc"),
        class_count=_read(top, "class_count", lambda value: _whole(value, 1, MAX_CLASSES), f"from 1 to {MAX_CLASSES}"),
        input=InputSpec(
            size=_read(inner, "input.size", _size, f"[width, height], each from 1 to {MAX_INPUT_SIDE}"),
            channels=_choice(inner, "input.channels", ("rgb", "bgr", "grey")),
            mean=_read(inner, "input.mean", lambda value: _three(value, -math.inf), "one number or three"),
            std=_read(inner, "input.std", lambda value: _three(value, 0), "one number or three, above 0"),
            resize=_choice(inner, "input.resize", RESIZE_MODES),
            pad=_read(inner, "input.pad", lambda value: _whole(value, 0, 255), "a whole number from 0 to 255"),
        ),
    )


def _section(content: object, form: type, prefix: str) -> dict[str, Any]:
    known = [field.name for field in fields(form)]
    if not isinstance(content, dict):
        raise InputError(f"{prefix[:-1] or 'a descriptor'} must be a map with keys from {', '.join(known)}")
    for key in content:
        if key not in known:
            raise InputError(
                f"unknown key {prefix + key!r}{did_you_mean(key[:99], known)}; known are {', '.join(known)}"
            )
    return {prefix + key: value for key, value in content.items() if value not in (None, "", "null", "~", [])}


def _read(section: dict[str, Any], key: str, convert: Callable[[Any], Any], expected: str) -> Any:
    try:
        return convert(section[key]) if key in section else None
    except InputError:
        raise
    except (OverflowError, TypeError, ValueError):
        raise InputError(f"{key} must be {expected}, not {section[key]!r}") from None


def _choice(section: dict[str, Any], key: str, choices: Collection[str]) -> str | None:
    value = str(section[key]).lower() if key in section else None
    if value is not None and value not in choices:
        raise InputError(f"{key} must be one of {', '.join(choices)}, not {section[key]!r}")
    return value


def _whole(value: Any, low: int, high: int) -> int:
    if not low <= int(value) <= high:
        raise ValueError
    return int(value)


def _size(value: Any) -> tuple[int, int]:
    width, height = (_whole(side, 1, MAX_INPUT_SIDE) for side in _repeated(value, 2))
    return width, height


def _three(value: Any, above: float) -> tuple[float, ...]:
    numbers = tuple(map(float, _repeated(value, 3)))
    if len(numbers) != 3 or not all(above < number < math.inf for number in numbers):
        raise ValueError
    return numbers


def _repeated(value: Any, count: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * count


FILE = "file"
DESCRIPTOR = "descriptor"
ASSUMPTION = "assumption"
_PLAIN = InputSpec(channels="rgb", mean=(0,) * 3, std=(1,) * 3, resize="stretch", pad=114)


@dataclass(frozen=True)
class Provenance:
    """`input` has no gaps. `origins` covers its keys, `head` and `nms_thresh`."""

    head: str
    input: InputSpec
    origins: dict[str, str]
    # A warning about an assumption that is often wrong.
    caution: str = ""

    def with_from_file(self, keys: Iterable[str]) -> "Provenance":
        """The same, after more has been found in the file."""
        return replace(self, origins=self.origins | dict.fromkeys(keys, FILE))


def settle(
    descriptor: Descriptor, head: str, in_file: InputSpec, assumed: InputSpec, *, flexible: bool = False
) -> Provenance:
    """The descriptor wins over the file, and the file over assumptions. A `flexible` model takes any size."""
    if descriptor.head not in (None, head):
        raise InputError(f"a file of this format has the head {head}, not {descriptor.head}")
    sources = {DESCRIPTOR: descriptor.input, FILE: in_file, ASSUMPTION: assumed.over(_PLAIN)}
    form = descriptor.input.over(in_file.over(sources[ASSUMPTION]))
    if form.depth != in_file.depth:
        kind = "grey" if in_file.depth == 1 else "colour"
        raise InputError(f"it takes a {kind} image, but input.channels is {form.channels}")
    if form.resize == "short_side" and not flexible:
        raise InputError(f"input.resize short_side gives each frame its own size, which this {head} cannot follow")
    origins = {
        key: next((origin for origin, source in sources.items() if getattr(source, key) is not None), ASSUMPTION)
        for key in vars(form)
    }
    return Provenance(
        head, form, {"head": DESCRIPTOR if descriptor.head else FILE, "nms_thresh": ASSUMPTION, **origins}
    )
