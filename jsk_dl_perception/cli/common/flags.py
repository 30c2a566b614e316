"""The detector's settings as flags."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.settings import DETECTOR, Setting, flag_name

_PLACEHOLDERS = {"names": "NAMES", "int": "N", "float": "X"}


class _EachBoolean(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        before = getattr(namespace, self.dest) or []
        super().__call__(parser, namespace, values, option_string)
        setattr(namespace, self.dest, [*before, getattr(namespace, self.dest)])


def add_detector_flags(
    parser: argparse.ArgumentParser, repeatable: bool = False, only: Iterable[str] = DETECTOR
) -> Any:
    """Add one flag for each setting, and give their group. The value of a `repeatable` one is a list."""
    group = parser.add_argument_group("detector", "Write a list with commas: --classes 'person,traffic light'.")
    add_flags(group, (DETECTOR[name] for name in only), repeatable)
    return group


def add_flags(group: Any, settings: Iterable[Setting], repeatable: bool = False) -> None:
    """Add one flag for each of these."""
    for setting in settings:
        name = flag_name(setting.name)
        if setting.kind == "bool":
            group.add_argument(
                name, action=_EachBoolean if repeatable else argparse.BooleanOptionalAction, help=setting.help
            )
        else:
            action = "append" if repeatable else "store"
            group.add_argument(name, action=action, metavar=_PLACEHOLDERS.get(setting.kind), help=setting.help)


def open_detector(options: argparse.Namespace) -> Detector:
    """The detector that the flags describe."""
    return Detector(**{name: getattr(options, name) for name in DETECTOR})


def refuse_overwriting(inputs: Iterable[Path], written: Iterable[Path]) -> None:
    """Raise if an output is one of the inputs."""
    real = set(map(os.path.realpath, inputs))
    for path in written:
        if os.path.realpath(path) in real:
            raise InputError(f"{path} is an input and would be overwritten; write the output elsewhere")
