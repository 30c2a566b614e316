"""Warnings about what a node was given and does not use, which ROS itself passes over in silence."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from rclpy.node import Node
from rclpy.utilities import remove_ros_args

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_yaml
from jsk_dl_perception.settings import LAUNCHED
from jsk_dl_perception.unknown_settings import advice, our_name


def parameter_advice(name: str) -> str:
    """Return the end of a message about a parameter that the node does not have."""
    if "image" in (name, our_name(name)):
        return "; here the camera is the topic 'image': remap it with -r image:=TOPIC"
    return advice(name, LAUNCHED)


def unused_input_warnings(node: Node) -> Iterator[str]:
    """Yield a warning for each parameter, parameter file and word of the command line that has no effect."""
    for name in node._parameter_overrides:
        if not node.has_parameter(name):
            yield f"the parameter {name!r} is not used{parameter_advice(name)}"
    if words := remove_ros_args(sys.argv)[1:]:
        names = [word.partition("=")[0].removesuffix(":") for word in words if word.startswith("-") or ":=" in word]
        hint = parameter_advice(names[0]) if names else ""
        yield f"{' '.join(words)!r} is not used{hint}. Give a parameter as --ros-args -p NAME:=VALUE"
    for flag, file in pairwise(sys.argv):
        if flag != "--params-file":
            continue
        # ROS has read the file, so what our own parser refuses is no fault.
        with suppress(InputError):
            sections = list(_section_names(read_yaml(Path(file))))
            full_name = node.get_fully_qualified_name()
            if sections and not any(_matches(full_name, section) for section in sections):
                yield f"{file} is not used: it is for {', '.join(sections)}, and this node is {full_name}"


def _section_names(content: object, prefix: str = "") -> Iterator[str]:
    """Yield the names of the nodes that a parameter file is for. A namespace may be a level of its own."""
    for key, value in content.items() if isinstance(content, dict) else ():
        if key == "ros__parameters":
            yield prefix
        else:
            yield from _section_names(value, f"{prefix}/{key.strip('/')}")


def _matches(full_name: str, section: str) -> bool:
    # `/**` stands for any number of namespaces, and so also for none.
    return fnmatchcase(full_name, section.replace("/**", "*"))
