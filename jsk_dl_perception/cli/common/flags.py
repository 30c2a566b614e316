"""Command-line flags made from the tables of settings."""

import argparse
from collections.abc import Iterable
from typing import Any

from jsk_dl_perception.settings import DETECTOR, Setting, flag_name
from jsk_dl_perception.unknown_settings import advice

_METAVARS = {"names": "NAMES", "int": "N", "float": "X", "range": "RANGE", "box": "X1,Y1,X2,Y2"}


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. It refuses an unknown flag with the name that was most likely meant."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Return the options and no other words. If there are any, end with status 2."""
        options, unknown = super().parse_known_args(args, namespace)
        if unknown:
            known = [flag[2:].replace("-", "_") for flag in self._option_string_actions if flag.startswith("--")]
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            hints = (advice(flag, known, flag_name) for flag in flags)
            self.error(f"unrecognized arguments: {' '.join(unknown)}{next(filter(None, hints), '')}")
        return options, unknown


class _AppendBoolean(argparse.BooleanOptionalAction):
    """Collects every `--flag` and `--no-flag` in a list, as the action `append` does for values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        super().__call__(parser, namespace, values, option_string)
        setattr(namespace, self.dest, [*earlier, getattr(namespace, self.dest)])


def add_flags(group: argparse._ActionsContainer, settings: Iterable[Setting], repeatable: bool = False) -> None:
    """Add one flag for each setting. The value of a `repeatable` flag is a list, and that of an absent one is None."""
    for setting in settings:
        name = flag_name(setting.name)
        if setting.kind == "bool":
            boolean_action = _AppendBoolean if repeatable else argparse.BooleanOptionalAction
            group.add_argument(name, action=boolean_action, help=setting.help)
        else:
            action = "append" if repeatable else "store"
            group.add_argument(name, action=action, metavar=_METAVARS.get(setting.kind), help=setting.help)


def add_detector_flags(
    parser: argparse.ArgumentParser, repeatable: bool = False, only: Iterable[str] = DETECTOR
) -> argparse._ArgumentGroup:
    """Add the flags of the detector's settings, or of `only` these, and return their group."""
    group = parser.add_argument_group("detector", "Write a list with commas: --classes 'person,traffic light'.")
    add_flags(group, (DETECTOR[name] for name in only), repeatable)
    return group
