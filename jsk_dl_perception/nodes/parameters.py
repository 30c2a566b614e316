"""The settings as ROS parameters."""

from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.exceptions import ParameterException
from rclpy.node import Node

from ..errors import InputError
from ..settings import NODE, Setting


def declare(node: Node, model: str) -> None:
    """Declare every setting, with `model` as the default model."""
    for name, setting in NODE.items():
        # An empty string stands for "unset", because `ros2 param dump` and rqt cannot show a parameter that is.
        default = model if name == "model" else "" if setting.default is None else setting.default
        try:
            node.declare_parameter(name, default, _describe(setting))
        except ParameterException as error:
            raise InputError(f"{name} must be {setting.constraint}: {error}") from None


def read(node: Node, model: str) -> dict[str, Any]:
    """Every setting's checked value."""
    given = {name: node.get_parameter_or(name).value for name in NODE}
    given["model"] = given["model"] or model
    return {name: setting.parse(given[name]) for name, setting in NODE.items()}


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
