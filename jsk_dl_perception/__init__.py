"""SSD, YOLO and Mask R-CNN on one shared GPU worker, with a CPU fallback."""

from importlib import import_module
from typing import TYPE_CHECKING

from jsk_dl_perception.errors import DetectorError, InputError

if TYPE_CHECKING:
    from jsk_dl_perception.detections import Detections
    from jsk_dl_perception.detector import Detector
    from jsk_dl_perception.tracking.tracker import Tracker

__all__ = ["Detections", "Detector", "DetectorError", "InputError", "Tracker"]
__version__ = "0.1.0"

# Launch files and the supervisor import this package too, and must not need NumPy or OpenCV.
_LAZY_MODULES = {"Detections": ".detections", "Detector": ".detector", "Tracker": ".tracking.tracker"}


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
