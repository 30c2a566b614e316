"""The settings as ROS parameters."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future as Outcome
from typing import Any, TypeVar

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.task import Future

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.settings import NODE, TOPICS, NodeSettings, Setting

# Parameter services whose answer may take long, while the executor goes on with frames and other services.

_Result = TypeVar("_Result")
# Each of these may fit only with the others' new values, as in a file for `ros2 param load`.
_OF_THE_MODEL = ("model", "label_names", "classes")


class ParameterServices:
    """Takes over the two services that set parameters. `change` is given one request at a time."""

    def __init__(self, node: Node, change: Callable[[list[Parameter]], Awaitable[SetParametersResult]]) -> None:
        self._change = change
        self._resumed = Future()
        # rclpy's futures are not safe to finish from another thread.
        self._finished = node.create_guard_condition(lambda: self._resumed.set_result(None))
        callbacks = {SetParameters: self._set, SetParametersAtomically: self._set_atomically}
        group = MutuallyExclusiveCallbackGroup()
        for service in node.services:
            if service.srv_type in callbacks:
                service.callback = callbacks[service.srv_type]
                service.callback_group = group
                group.add_entity(service)

    async def in_background(self, work: Callable[[], _Result]) -> _Result:
        """What `work` gives or raises on another thread. It is for `change`."""
        outcome: Outcome[_Result] = Outcome()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._finished.trigger()

        self._resumed = Future()
        # Not a pool, whose thread would hold up the exit until a download had ended.
        threading.Thread(target=run, name="load", daemon=True).start()
        await self._resumed
        return outcome.result()

    async def _set_atomically(self, request: Any, response: Any) -> Any:
        response.result = await self._change([Parameter.from_parameter_msg(each) for each in request.parameters])
        return response

    async def _set(self, request: Any, response: Any) -> Any:
        changes = [Parameter.from_parameter_msg(each) for each in request.parameters]
        together = [change for change in changes if change.name in _OF_THE_MODEL]
        shared = await self._change(together) if together else None
        for change in changes:
            response.results.append(shared if change.name in _OF_THE_MODEL else await self._change([change]))
        return response


def declare(node: Node, model: str) -> None:
    """Declare every setting, with `model` as the default model."""
    for name, setting in NODE.items():
        # An empty string stands for "unset", because `ros2 param dump` and rqt cannot show a parameter that is.
        default = model if name == "model" else "" if setting.default is None else setting.default
        try:
            node.declare_parameter(name, default, _describe(setting))
        except ParameterException as error:
            raise InputError(f"{name} must be {setting.constraint}: {error}") from None


def read(node: Node, model: str, changes: Mapping[str, Any]) -> NodeSettings:
    """Every setting's checked value, as it is after these changes."""
    given = {name: node.get_parameter_or(name).value for name in NODE} | dict(changes)
    given["model"] = given["model"] or model
    for name in TOPICS:
        # `-r depth:=TOPIC` is the habit of many, and must not leave 3D off without a word.
        if not given[name] and node.resolve_topic_name(name) != node.resolve_topic_name(name, only_expand=True):
            given[name] = name
    return NodeSettings.parse(given)


def checked(node: Node, changes: Iterable[Parameter]) -> dict[str, Any]:
    """The new values of the settings among these parameters, as they are given."""
    values = {}
    for change in changes:
        if not node.has_parameter(change.name):
            raise InputError(f"there is no parameter {change.name!r}{did_you_mean(change.name, NODE)}")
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
