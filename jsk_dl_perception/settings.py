"""The settings behind keyword arguments, ROS parameters, launch arguments and flags.

Each setting is declared once, as a typed field of a dataclass. The tables at the end describe the same fields, for
the code that declares parameters and flags.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from jsk_dl_perception.errors import InputError

MAX_DETECTIONS = 10_000
Kind = Literal["text", "names", "bool", "int", "float", "range", "box"]
#: A list of class names, or one word that stands for them: a name, a file or a built-in set.
Names = str | list[str]
#: `auto`, `full`, or the values of black and white.
PixelRange = str | tuple[int, int]
#: x1, y1, x2, y2 in a frame's pixels.
Rectangle = tuple[int, int, int, int]
_Self = TypeVar("_Self", bound="Settings")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class ModelThresholds:
    """A model's defaults for `score_thresh` and `track_thresh`, which depend on how high its scores run."""

    score: float
    #: With `track_thresh` unset, a box that scores above this has an id at once.
    track: float

    def resolve_score(self, score_thresh: float | None) -> float:
        """Return the given threshold, or the model's if it is unset."""
        return self.score if score_thresh is None else score_thresh


#: Those of a model that was trained for a fixed list of classes.
USUAL_THRESHOLDS = ModelThresholds(score=0.25, track=0.7)


@dataclass(frozen=True)
class Setting:
    """The description of one setting, which also parses and checks its values."""

    name: str
    kind: Kind
    default: Any
    description: str
    #: The range of a number.
    limits: tuple[float, float] | None = None
    #: The regular expression that text must match, and the same in words.
    pattern: str | None = None
    expected: str = ""
    #: Whether it can change between two frames, without loading the model again.
    live: bool = False

    @property
    def constraint(self) -> str:
        """What a value must be, in words."""
        if self.limits:
            number = "a whole number" if self.kind == "int" else "a number"
            return f"{number} from {self.limits[0]:g} to {self.limits[1]:g}"
        return "true or false" if self.kind == "bool" else self.expected

    @property
    def help(self) -> str:
        """The description, with the constraint and the default."""
        default = "" if self.default is None else f" Default: {str(self.default).lower()}."
        return f"{self.description} Takes {self.constraint}.{default}"

    def parse(self, value: object) -> Any:
        """Return the value in its proper type, or raise InputError.

        Text is accepted for every kind. None or an empty value means the default.
        """
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            value = value.strip()
        elif isinstance(value, Iterable) and not isinstance(value, dict):
            value = list(value)
        if value is None or (isinstance(value, str | list) and value in ("", "[]", [])):
            return self.default
        try:
            return self._convert(value)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{self.name} must be {self.constraint}, not {value!r}") from None

    def _convert(self, value: Any) -> Any:
        if self.kind == "bool":
            return _BOOLEANS[str(value).lower()]
        if self.kind == "names":
            return _parse_names(value)
        if self.kind == "range":
            return _parse_range(value)
        if self.kind == "box":
            return _parse_rectangle(value)
        if self.kind == "text":
            if not re.fullmatch(self.pattern or ".+", value):
                raise ValueError
            return value
        number = float(value)
        low, high = self.limits or (number, number)
        if isinstance(value, bool) or not low <= number <= high or (self.kind == "int" and not number.is_integer()):
            raise ValueError
        return int(number) if self.kind == "int" else number


def _parse_names(value: Any) -> Names:
    if isinstance(value, dict):
        raise TypeError
    if isinstance(value, list):
        return [str(name).strip() for name in value]
    text = str(value)
    bracketed = text.startswith("[") and text.endswith("]")
    if bracketed or ("," in text and not os.path.exists(os.path.expanduser(text))):
        return [name.strip().strip("'\"") for name in (text[1:-1] if bracketed else text).split(",")]
    return text


def _parse_range(value: Any) -> PixelRange:
    if value in ("auto", "full"):
        return str(value)
    low, high = map(float, _parse_names(value) if isinstance(value, list) or "," in value else ())
    if not (0 <= low < high < 1 << 16 and low.is_integer() and high.is_integer()):
        raise ValueError
    return int(low), int(high)


def _parse_rectangle(value: Any) -> Rectangle:
    words = _parse_names(value)
    if isinstance(words, str):
        raise ValueError
    left, top, right, bottom = corners = [float(each) for each in words]
    if not (0 <= left < right and 0 <= top < bottom and all(each.is_integer() for each in corners)):
        raise ValueError
    return int(left), int(top), int(right), int(bottom)


def setting(kind: Kind, default: Any, description: str, **details: Any) -> Any:
    """Declare a field of a `Settings` dataclass. `details` are the optional fields of `Setting`."""
    return field(default=default, metadata={"setting": Setting("", kind, default, description, **details)})


@dataclass(frozen=True)
class Settings:
    """The base of a group of settings, whose fields are declared with `setting`."""

    @classmethod
    def table(cls) -> dict[str, Setting]:
        """Return the description of each field, by name."""
        return {each.name: replace(each.metadata["setting"], name=each.name) for each in fields(cls)}

    @classmethod
    def parse(cls: type[_Self], values: Mapping[str, object]) -> _Self:
        """Check the values that belong to this group, and ignore the others. A missing one takes its default."""
        return cls(**{name: each.parse(values.get(name)) for name, each in cls.table().items()})


@dataclass(frozen=True)
class DetectorSettings(Settings):
    """The arguments of `Detector`."""

    model: str = setting("text", "yolox-nano", "The model to run.", expected="a catalog name, weights or a descriptor")
    label_names: Names | None = setting(
        "names",
        None,
        "Class names, or for OWL-ViT the things to look for. Unset: the model's own, else numbers.",
        expected="a list, a file, coco, coco91 or voc",
    )
    device: str = setting(
        "text", "cuda", "Where to run.", pattern=r"cpu|cuda(:\d{1,3})?", expected="cuda, cuda:N or cpu"
    )
    cpu_fallback: bool = setting(
        "bool", True, "If the GPU cannot be used: warn and use the CPU (true), or fail (false)."
    )
    precision: str = setting(
        "text",
        "auto",
        "Precision on the GPU. auto is fp16 where there are tensor cores.",
        pattern="auto|fp16|fp32",
        expected="auto, fp16 or fp32",
    )
    use_cudnn: bool = setting("bool", True, "False runs convolutions on the package's own CUDA kernel.")
    cpu_threads: int | None = setting(
        "int", None, "The CPU engine's thread limit. Unset: the cores, up to 4.", limits=(1, 256)
    )
    match_aspect: bool = setting(
        "bool", False, "Run a fully convolutional model at each frame's aspect ratio, which spares it the padding."
    )
    multi_label: bool = setting("bool", False, "Keep every class of a box above the threshold, not only its best.")
    score_thresh: float | None = setting(
        "float",
        None,
        "Keep boxes that score above this. Unset: the model's, which is 0.25 for all but OWL-ViT.",
        limits=(0, 1),
        live=True,
    )
    nms_thresh: float | None = setting(
        "float",
        None,
        "Drop a box whose IoU with a better one of its class is above this. Unset: the model's.",
        limits=(0, 1),
        live=True,
    )
    max_detections: int = setting("int", 100, "The most boxes for one frame.", limits=(1, MAX_DETECTIONS), live=True)
    classes: Names | None = setting(
        "names", None, "Classes to keep. Unset: all.", expected="a list of names or ids", live=True
    )
    pixel_range: PixelRange = setting(
        "range",
        "auto",
        "The values of a 16-bit camera that are black and white.",
        expected="auto, full, or [low, high] from 0 to 65535",
        live=True,
    )
    agnostic_nms: bool = setting("bool", False, "Run NMS across classes, and not within each.", live=True)
    roi: Rectangle | None = setting(
        "box",
        None,
        "Look only in this rectangle. Unset: the whole frame.",
        expected="[x1, y1, x2, y2] in whole pixels, with 0 <= x1 < x2 and 0 <= y1 < y2",
        live=True,
    )
    ignore_mask: str | None = setting(
        "text", None, "Drop what lies on the white part of this image.", expected="an image file", live=True
    )
    tile_size: int = setting(
        "int", 0, "Also run overlapping tiles of this many pixels a side. 0: none.", limits=(0, 16384), live=True
    )


@dataclass(frozen=True)
class TrackingSettings(Settings):
    """Whether objects are tracked, and the arguments of `Tracker`."""

    track: bool = setting("bool", False, "Give each object an id that it keeps from frame to frame.", live=True)
    track_thresh: float | None = setting(
        "float",
        None,
        "A box must score above this to start a track. Unset: above the model's, or be published steadily.",
        limits=(0, 1),
        live=True,
    )
    track_timeout: float = setting(
        "float", 2.0, "A track ends after this many seconds unseen.", limits=(0, 600), live=True
    )


def _topic(description: str) -> Any:
    return setting("text", None, description, pattern=r"(?a)(~/|/)?(?!\d)\w+(/(?!\d)\w+)*", expected="a topic's name")


@dataclass(frozen=True)
class DepthTopics(Settings):
    """The topics that a node needs for 3D."""

    depth: str | None = _topic("The depth image's topic, raw or compressed. It turns 3D on.")
    camera_info: str | None = _topic("The image's calibration. Unset: beside the image.")
    depth_camera_info: str | None = _topic("The depth's calibration. Unset: beside the depth, if any.")


@dataclass(frozen=True)
class DepthSettings(DepthTopics):
    """All of a node's settings for 3D."""

    rectified: str = setting(
        "text",
        "auto",
        "Which topics are free of lens distortion. auto: those with rect in their name.",
        pattern="auto|none|image|depth|both",
        expected="auto, none, image, depth or both",
    )
    target_frame: str | None = setting(
        "text",
        None,
        "The TF frame of the 3D boxes. Unset: the image's.",
        pattern=r"\S+",
        expected="a frame's name",
        live=True,
    )
    depth_tolerance: float = setting(
        "float", 0.05, "The most seconds between an image and its depth.", limits=(0, 10), live=True
    )
    min_depth: float | None = setting("float", None, "Ignore depths under so many metres.", limits=(0, 1000), live=True)
    max_depth: float | None = setting("float", None, "Ignore depths over so many metres.", limits=(0, 1000), live=True)
    box_3d: str = setting(
        "text",
        "surface",
        "surface: a box on the visible surface. upright: the whole object's, standing on target_frame's z axis.",
        pattern="surface|upright",
        expected="surface or upright",
        live=True,
    )
    publish_tf: bool = setting("bool", False, "Publish a TF frame for each track.", live=True)


# A dataclass takes its bases' fields from right to left, so these lists are in the reverse of the manual's order.
@dataclass(frozen=True)
class ProcessorSettings(TrackingSettings, DetectorSettings):
    """The settings of detection and tracking together."""


@dataclass(frozen=True)
class NodeSettings(DepthSettings, ProcessorSettings):
    """The parameters of a detector node."""

    max_rate: float = setting(
        "float", 0.0, "The most frames to process a second. 0: no limit.", limits=(0, 1000), live=True
    )
    priority: int = setting("int", 0, "Frames with a higher one go first on the worker.", limits=(-10, 10), live=True)
    lazy: bool = setting("bool", False, "Subscribe to the camera only while a result has a subscriber.", live=True)
    on_demand: bool = setting("bool", False, "Process a frame only when ~/detect_once is called.", live=True)
    autostart: bool = setting("bool", True, "Configure and activate at once. False leaves that to a lifecycle manager.")


def by_name(*settings: Setting) -> dict[str, Setting]:
    """Return a table of these settings."""
    return {each.name: each for each in settings}


DETECTOR = DetectorSettings.table()
TRACKING = TrackingSettings.table()
TOPICS = DepthTopics.table()
DEPTH = DepthSettings.table()
NODE = NodeSettings.table()
#: The arguments of a launch file that starts a detector node.
LAUNCHED = NODE | by_name(Setting("use_sim_time", "bool", False, "Follow /clock, as for a bag."))


def flag_name(name: str) -> str:
    """Return a setting's name as it is typed on a command line."""
    return "--" + name.replace("_", "-")


def device_name(device: str) -> str:
    """Return a checked `device` as `cpu` or `cuda:N`."""
    return device if device == "cpu" else f"cuda:{int(device.partition(':')[2] or 0)}"
