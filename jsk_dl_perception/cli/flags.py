"""The detector's settings as flags."""

import argparse

from ..detector import Detector
from ..settings import DETECTOR

_PLACEHOLDERS = {"names": "NAMES", "int": "N", "float": "X"}


def add_detector_flags(parser: argparse.ArgumentParser) -> None:
    """Add one flag for each setting."""
    group = parser.add_argument_group("detector", "Write a list with commas: --classes 'person,traffic light'.")
    for name, setting in DETECTOR.items():
        flag = "--" + name.replace("_", "-")
        if setting.kind == "bool":
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=setting.help)
        else:
            group.add_argument(flag, metavar=_PLACEHOLDERS.get(setting.kind), help=setting.help)


def open_detector(options: argparse.Namespace) -> Detector:
    """The detector that the flags describe."""
    return Detector(**{name: getattr(options, name) for name in DETECTOR})
