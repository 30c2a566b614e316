"""The one table of settings behind keyword arguments, ROS parameters, launch arguments and flags."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from jsk_dl_perception.errors import InputError, did_you_mean

MAX_DETECTIONS = 10_000
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Setting:
    """One setting: how it is described, and how a value for it is read and checked."""

    name: str
    kind: Literal["text", "names", "bool", "int", "float"]
    default: Any
    description: str
    limits: tuple[float, float] | None = None
    pattern: str | None = None
    expected: str = ""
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
        """The value in its proper type. Text is accepted for every kind, and unset or empty means the default."""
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
            return _names(value)
        if self.kind == "text":
            if not re.fullmatch(self.pattern or ".+", value):
                raise ValueError
            return value
        number = float(value)
        low, high = self.limits or (number, number)
        if isinstance(value, bool) or not low <= number <= high or (self.kind == "int" and not number.is_integer()):
            raise ValueError
        return int(number) if self.kind == "int" else number


def _names(value: Any) -> str | list[str]:
    if isinstance(value, dict):
        raise TypeError
    if isinstance(value, list):
        return [str(name).strip() for name in value]
    text = str(value)
    bracketed = text.startswith("[") and text.endswith("]")
    if bracketed or ("," in text and not os.path.exists(os.path.expanduser(text))):
        return [name.strip().strip("'\"") for name in (text[1:-1] if bracketed else text).split(",")]
    return text


def by_name(*settings: Setting) -> dict[str, Setting]:
    """A table of these."""
    return {setting.name: setting for setting in settings}


def flag_name(name: str) -> str:
    """A setting as it is typed on a command line."""
    return "--" + name.replace("_", "-")


DETECTOR = by_name(
    Setting("model", "text", "yolox-nano", "The model to run.", expected="a catalog name, weights or a descriptor"),
    Setting(
        "label_names",
        "names",
        None,
        "Class names. Unset: the model's own, else numbers.",
        expected="a list, a file, coco, coco91 or voc",
    ),
    Setting("device", "text", "cuda", "Where to run.", pattern=r"cpu|cuda(:\d{1,3})?", expected="cuda, cuda:N or cpu"),
    Setting("cpu_fallback", "bool", True, "If the GPU cannot be used: warn and use the CPU (true), or fail (false)."),
    Setting(
        "precision",
        "text",
        "auto",
        "Precision on the GPU. auto is fp16 where there are tensor cores.",
        pattern="auto|fp16|fp32",
        expected="auto, fp16 or fp32",
    ),
    Setting("use_cudnn", "bool", True, "False runs convolutions on the package's own CUDA kernel."),
    Setting("cpu_threads", "int", None, "The CPU engine's thread limit. Unset: the cores, up to 4.", limits=(1, 256)),
    Setting(
        "match_aspect",
        "bool",
        False,
        "Run a fully convolutional model at each frame's aspect ratio, which spares it the padding.",
    ),
    Setting("multi_label", "bool", False, "Keep every class of a box above the threshold, not only its best."),
    Setting("score_thresh", "float", 0.25, "Keep boxes that score above this.", limits=(0, 1), live=True),
    Setting(
        "nms_thresh",
        "float",
        None,
        "Drop a box whose IoU with a better one of its class is above this. Unset: the model's.",
        limits=(0, 1),
        live=True,
    ),
    Setting("max_detections", "int", 100, "The most boxes for one frame.", limits=(1, MAX_DETECTIONS), live=True),
    Setting("classes", "names", None, "Classes to keep. Unset: all.", expected="a list of names or ids", live=True),
)

TRACKING = by_name(
    Setting("track", "bool", False, "Give each object an id that it keeps from frame to frame.", live=True),
    Setting("track_thresh", "float", 0.7, "A box must score above this to start a track.", limits=(0.1, 1), live=True),
    Setting("track_timeout", "float", 2.0, "A track ends after this many seconds unseen.", limits=(0, 600), live=True),
)

_TOPIC: dict[str, Any] = {"pattern": r"(?a)(~/|/)?(?!\d)\w+(/(?!\d)\w+)*", "expected": "a topic's name"}
TOPICS = by_name(
    Setting("depth", "text", None, "The depth image's topic, raw or compressed. It turns 3D on.", **_TOPIC),
    Setting("camera_info", "text", None, "The image's calibration. Unset: beside the image.", **_TOPIC),
    Setting("depth_camera_info", "text", None, "The depth's calibration. Unset: beside the depth, if any.", **_TOPIC),
)

DEPTH = TOPICS | by_name(
    Setting(
        "rectified",
        "text",
        "auto",
        "Which topics are free of lens distortion. auto: those with rect in their name.",
        pattern="auto|none|image|depth|both",
        expected="auto, none, image, depth or both",
    ),
    Setting(
        "target_frame",
        "text",
        None,
        "The TF frame of the 3D boxes. Unset: the image's.",
        pattern=r"\S+",
        expected="a frame's name",
        live=True,
    ),
    Setting(
        "depth_tolerance", "float", 0.05, "The most seconds between an image and its depth.", limits=(0, 10), live=True
    ),
)

_SCHEDULING = by_name(
    Setting("max_rate", "float", 0.0, "The most frames to process a second. 0: no limit.", limits=(0, 1000), live=True),
    Setting("priority", "int", 0, "Frames with a higher one go first on the worker.", limits=(-10, 10), live=True),
    Setting("lazy", "bool", False, "Subscribe to the camera only while a result has a subscriber.", live=True),
    Setting("autostart", "bool", True, "Configure and activate at once. False leaves that to a lifecycle manager."),
)

NODE = DETECTOR | TRACKING | DEPTH | _SCHEDULING
LAUNCHED = NODE | by_name(Setting("use_sim_time", "bool", False, "Follow /clock, as for a bag."))


def device_name(device: str) -> str:
    """A checked `device` as `cpu` or `cuda:N`."""
    return device if device == "cpu" else f"cuda:{int(device.partition(':')[2] or 0)}"


def typo_warnings(names: Iterable[str]) -> list[str]:
    """A warning for each name that is nearly a setting's. Other names may be meant for another node."""
    return [
        f"{name!r} is not used{hint}" for name in names if name not in NODE and (hint := did_you_mean(name, NODE, 0.85))
    ]
