"""The settings as ROS parameters: declaring them, reading them, and the services that change them."""

import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.task import Future

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.ros.detector.unused import parameter_advice
from jsk_dl_perception.settings import NODE, TOPICS, NodeSettings, Setting

_Result = TypeVar("_Result")
# Each of these may fit only with the others' new values, as in a file for `ros2 param load`.
_CHANGED_TOGETHER = ("model", "label_names", "classes")


def declare_settings(node: Node, default_model: str) -> None:
    """Declare a parameter for every setting. Raises InputError if one was given a value outside its range."""
    for name, setting in NODE.items():
        default = default_model if name == "model" else setting.default
        try:
            # An empty string stands for "unset", because `ros2 param dump` and rqt cannot show a parameter that is.
            node.declare_parameter(name, "" if default is None else default, _descriptor(setting))
        except ParameterException as error:
            raise InputError(f"{name} must be {setting.constraint}: {error}") from None


def _descriptor(setting: Setting) -> ParameterDescriptor:
    # Static typing would reject `score_thresh: 1` and `classes: []`.
    descriptor = ParameterDescriptor(
        description=setting.description, additional_constraints=setting.constraint, dynamic_typing=True
    )
    if setting.limits:
        low, high = setting.limits
        if setting.kind == "int":
            descriptor.integer_range = [IntegerRange(from_value=int(low), to_value=int(high))]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(low), to_value=float(high))]
    return descriptor


def read_settings(node: Node, default_model: str, changes: Mapping[str, object]) -> NodeSettings:
    """Return the node's settings as they would be after these changes. Raises InputError for a bad value."""
    values = {name: node.get_parameter_or(name).value for name in NODE} | dict(changes)
    values["model"] = values["model"] or default_model
    for name in TOPICS:
        # `-r depth:=TOPIC` is the habit of many, and must not leave 3D off without a word.
        if not values[name] and _is_remapped(node, name):
            values[name] = name
    return NodeSettings.parse(values)


def _is_remapped(node: Node, topic: str) -> bool:
    return bool(node.resolve_topic_name(topic) != node.resolve_topic_name(topic, only_expand=True))


def check_changes(node: Node, changes: Iterable[Parameter]) -> dict[str, object]:
    """Return the new values, unparsed, of those parameters that are settings. Raises InputError for a bad one."""
    values = {}
    for change in changes:
        if not node.has_parameter(change.name):
            raise InputError(f"there is no parameter {change.name!r}{parameter_advice(change.name)}")
        if change.name in NODE:
            NODE[change.name].parse(change.value)
            values[change.name] = change.value
    return values


class AsyncParameterServices:
    """Takes over a node's two services that set parameters, and passes one request at a time to `on_change`.

    That is a coroutine, so its answer may take long while the executor goes on with frames and other services.
    """

    def __init__(self, node: Node, on_change: Callable[[list[Parameter]], Awaitable[SetParametersResult]]) -> None:
        self._on_change = on_change
        self._resume = Future()
        # rclpy's futures are not safe to finish from another thread.
        self._work_done = node.create_guard_condition(lambda: self._resume.set_result(None))
        callbacks = {SetParameters: self._set, SetParametersAtomically: self._set_atomically}
        group = MutuallyExclusiveCallbackGroup()
        for service in node.services:
            if service.srv_type in callbacks:
                service.callback = callbacks[service.srv_type]
                service.callback_group = group
                group.add_entity(service)

    async def in_background(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` on another thread, and return or raise what it does. Only `on_change` may await this."""
        outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._work_done.trigger()

        self._resume = Future()
        # Not a pool, whose thread would hold up the exit until a download had ended.
        threading.Thread(target=run, name="load", daemon=True).start()
        await self._resume
        return outcome.result()

    async def _set_atomically(self, request: Any, response: Any) -> Any:
        response.result = await self._on_change([Parameter.from_parameter_msg(each) for each in request.parameters])
        return response

    async def _set(self, request: Any, response: Any) -> Any:
        changes = [Parameter.from_parameter_msg(each) for each in request.parameters]
        together = [change for change in changes if change.name in _CHANGED_TOGETHER]
        shared_result = await self._on_change(together) if together else None
        for change in changes:
            result = shared_result if change.name in _CHANGED_TOGETHER else await self._on_change([change])
            response.results.append(result)
        return response
