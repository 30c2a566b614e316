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
from jsk_dl_perception.settings import NODE, TOPICS, USUAL_THRESHOLDS, ModelThresholds, NodeSettings, Setting

_Result = TypeVar("_Result")
# In each group, one may fit only with the others' new values, as in a file for `ros2 param load`.
_CHANGED_TOGETHER = (("model", "label_names", "classes"), ("box_3d", "target_frame"), ("min_depth", "max_depth"))


class SettingParameters:
    """Declares a parameter for every setting. Raises InputError if one was given a value outside its range."""

    def __init__(self, node: Node, default_model: str) -> None:
        self._node = node
        self._default_model = default_model
        # Programs read the thresholds as numbers, so they show the model's while they are unset.
        thresholds = _by_parameter(USUAL_THRESHOLDS)
        shown = {"model": default_model, **thresholds}
        self._is_unset = dict.fromkeys(thresholds, True)
        self._note_unset(node._parameter_overrides.values())
        for name, setting in NODE.items():
            default = shown.get(name, setting.default)
            try:
                # An empty string stands for "unset", because `ros2 param dump` and rqt cannot show a parameter that is.
                node.declare_parameter(name, "" if default is None else default, _descriptor(setting))
            except ParameterException as error:
                raise InputError(f"{name} must be {setting.constraint}: {error}") from None

    def read(self, changes: Mapping[str, object]) -> NodeSettings:
        """Return the settings as they would be after these changes. Raises InputError for a bad value."""
        values = {name: self._node.get_parameter_or(name).value for name in NODE}
        values.update({name: None for name, is_unset in self._is_unset.items() if is_unset})
        values.update(changes)
        values["model"] = values["model"] or self._default_model
        for name in TOPICS:
            # `-r depth:=TOPIC` is the habit of many, and must not leave 3D off without a word.
            if not values[name] and _is_remapped(self._node, name):
                values[name] = name
        settings = NodeSettings.parse(values)
        _check_depth_settings(settings)
        return settings

    def write(self, changes: list[Parameter]) -> SetParametersResult:
        """Set all of these parameters, or none."""
        result = self._node.set_parameters_atomically(changes)
        if result.successful:
            self._note_unset(changes)
        return result

    def show_thresholds(self, thresholds: ModelThresholds) -> None:
        """Let the thresholds that are unset show those of the model in use."""
        for name, value in _by_parameter(thresholds).items():
            if self._is_unset[name] and self._node.get_parameter_or(name).value != value:
                self._node.set_parameters([Parameter(name, value=value)])

    def _note_unset(self, given: Iterable[Parameter]) -> None:
        for parameter in given:
            if parameter.name in self._is_unset:
                self._is_unset[parameter.name] = parameter.value in (None, "")


def _by_parameter(thresholds: ModelThresholds) -> dict[str, float]:
    return {"score_thresh": thresholds.score, "track_thresh": thresholds.track}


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


def _check_depth_settings(settings: NodeSettings) -> None:
    if settings.box_3d == "upright" and settings.depth and not settings.target_frame:
        raise InputError("box_3d is upright, which needs a target_frame whose z axis points up, such as base_link")
    if settings.max_depth is not None and settings.max_depth <= (settings.min_depth or 0):
        raise InputError(
            f"max_depth must be more than {settings.min_depth or 0:g}, or unset, not {settings.max_depth:g}"
        )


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
        shared_results: dict[str, SetParametersResult] = {}
        for names in _CHANGED_TOGETHER:
            if together := [change for change in changes if change.name in names]:
                shared_results |= dict.fromkeys(names, await self._on_change(together))
        for change in changes:
            response.results.append(shared_results.get(change.name) or await self._on_change([change]))
        return response
