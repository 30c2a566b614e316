"""SSD and YOLO object detection on one shared GPU worker, with a CPU fallback."""

from importlib import import_module
from typing import TYPE_CHECKING

from jsk_dl_perception.errors import DetectorError, InputError

if TYPE_CHECKING:
    from jsk_dl_perception.detector import Detections, Detector

__all__ = ["Detections", "Detector", "DetectorError", "InputError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Launch files and the supervisor import this package too, and must not need NumPy or OpenCV.
    if name in __all__:
        return getattr(import_module(".detector", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
