"""The frame of every launch file: it declares the arguments, warns of those that it does not know, and starts nodes."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.logging import get_logger
from launch_ros.actions import Node

from jsk_dl_perception.ros.launch.environment import PACKAGE, has_leftover_localhost_only
from jsk_dl_perception.settings import LAUNCHED
from jsk_dl_perception.unknown_settings import advice, our_name
from launch import LaunchDescription

# launch and launch_ros keep these among the arguments.
_LAUNCH_OWN_NAMES = (
    "emulate_tty",
    "global_params",
    "launch-prefix",
    "launch-prefix-filter",
    "ros_namespace",
    "ros_remaps",
    "sigkill_timeout",
    "sigterm_timeout",
)
_DETECTOR_ARGUMENTS = frozenset([*LAUNCHED, "image", "name"])


def launch_description(
    arguments: Sequence[DeclareLaunchArgument], start: Callable[[Mapping[str, str]], list[Node]], left_out: str = ""
) -> LaunchDescription:
    """Return a launch file's description. `start` gets the values of the arguments, and returns the nodes.

    `left_out` says why the file lacks some of detect.launch.py's arguments.
    """
    names = [argument.name for argument in arguments]

    def check_and_start(context: Any) -> list[Node]:
        for warning in _warnings(context, names, left_out):
            get_logger(PACKAGE).warning(warning)
        return start({name: context.launch_configurations[name] for name in names})

    return LaunchDescription([*arguments, OpaqueFunction(function=check_and_start)])


def _warnings(context: Any, known: Collection[str], left_out: str) -> Iterator[str]:
    without_advice = []
    for name in context.launch_configurations:
        if name in known or name in _LAUNCH_OWN_NAMES:
            continue
        ours = our_name(name) or name
        if ours in _DETECTOR_ARGUMENTS and ours not in known:
            spelling = "" if ours == name else f" (our {ours!r})"
            yield f"the launch argument {name!r} is not used{spelling}: {left_out}"
        elif hint := advice(name, known):
            yield f"the launch argument {name!r} is not used{hint}"
        else:
            without_advice.append(name)
    # A file that includes this one passes on all of its own arguments, and so do the others that it includes.
    if without_advice and (unknown := sorted(set(without_advice) - _declared_in_any_file(context))):
        yield f"these launch arguments are not used by {PACKAGE}: {', '.join(unknown)}"
    if has_leftover_localhost_only(os.environ):
        yield "this ROS ignores ROS_LOCALHOST_ONLY; in its place, set ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST"


def _declared_in_any_file(context: Any) -> set[str]:
    # The event that is being handled has the outermost file, unless this one was included by a timer or a handler.
    outermost = getattr(context.get_locals_as_dict().get("event"), "launch_description", None)
    return {argument.name for argument in outermost.get_launch_arguments()} if outermost else set()
