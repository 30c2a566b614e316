"""The settings as ROS parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter

from ..errors import InputError, nearest
from ..settings import NODE, TOPICS, Setting


def declare(node: Node, model: str) -> None:
    """Declare every setting, with `model` as the default model."""
    for name, setting in NODE.items():
        # An empty string stands for "unset", because `ros2 param dump` and rqt cannot show a parameter that is.
        default = model if name == "model" else "" if setting.default is None else setting.default
        try:
            node.declare_parameter(name, default, _describe(setting))
        except ParameterException as error:
            raise InputError(f"{name} must be {setting.constraint}: {error}") from None


def read(node: Node, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting's checked value, as it is after these changes."""
    given = {name: node.get_parameter_or(name).value for name in NODE} | dict(changes)
    given["model"] = given["model"] or model
    for name in TOPICS:
        # `-r depth:=TOPIC` is the habit of many, and must not leave 3D off without a word.
        if not given[name] and node.resolve_topic_name(name) != node.resolve_topic_name(name, only_expand=True):
            given[name] = name
    return {name: setting.parse(given[name]) for name, setting in NODE.items()}


def checked(node: Node, changes: Iterable[Parameter]) -> dict[str, Any]:
    """The new values of the settings among these parameters, as they are given."""
    values = {}
    for change in changes:
        if not node.has_parameter(change.name):
            raise InputError(f"there is no parameter {change.name!r}{nearest(change.name, NODE)}")
        if change.name in NODE:
            NODE[change.name].parse(change.value)
            values[change.name] = change.value
    return values


def _describe(setting: Setting) -> ParameterDescriptor:
    # Static typing would reject `score_thresh: 1` and `classes: []`.
    descriptor = ParameterDescriptor(
        description=setting.description, additional_constraints=setting.constraint, dynamic_typing=True
    )
    if setting.limits and setting.kind == "int":
        low, high = map(int, setting.limits)
        descriptor.integer_range = [IntegerRange(from_value=low, to_value=high)]
    elif setting.limits:
        descriptor.floating_point_range = [
            FloatingPointRange(from_value=float(setting.limits[0]), to_value=float(setting.limits[1]))
        ]
    return descriptor
