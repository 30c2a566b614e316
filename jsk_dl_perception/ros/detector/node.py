"""The detector node: its lifecycle and its parameters."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.ros.detector import parameters
from jsk_dl_perception.ros.detector.parameters import ParameterServices
from jsk_dl_perception.ros.detector.stream import Setup, Stream, load_detector
from jsk_dl_perception.ros.inputs.image import ImageInput
from jsk_dl_perception.ros.process import reason_of
from jsk_dl_perception.settings import DETECTOR, NODE, NodeSettings, typo_warnings
from jsk_dl_perception.tracking.tracker import Tracker

_REPORT_SECONDS = 1.0
# Reports must not stop with a paused simulation.
_STEADY = Clock(clock_type=ClockType.STEADY_TIME)


class DetectorNode(LifecycleNode):  # type: ignore[misc]
    """Configuring loads the model, and activating subscribes to the camera."""

    def __init__(self, name: str, model: str) -> None:
        super().__init__(name)
        self._default_model = model
        self._tracker = Tracker()
        self._stream: Stream | None = None
        self._troubles: dict[str, str | None] = {}
        #: Why the last `configure` failed.
        self.failure: Exception | None = None
        parameters.declare(self, model)
        for warning in typo_warnings(self._parameter_overrides):
            self.get_logger().warning(warning)
        self._setting = ParameterServices(self, self._change)
        self._survive_invalid_transitions()
        # diagnostic_updater is not used: its timer stops with a paused simulation clock.
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_timer(_REPORT_SECONDS, self._report, clock=_STEADY)

    def settings(self) -> NodeSettings:
        """The parameters' checked values."""
        return parameters.read(self, self._default_model, {})

    def on_configure(self, _: object) -> Any:
        """Load the model and advertise the outputs."""
        try:
            settings = self.settings()
            self.get_logger().info(f"loading {settings.model}")
            with ExitStack() as on_failure:
                detector = on_failure.enter_context(load_detector(settings))
                self._stream = Stream(self, Setup.of(detector, settings, self._tracker))
                on_failure.pop_all()
        # rclpy would swallow it without a word.
        except Exception as error:
            self.failure = error
            self.get_logger().error(reason_of(error))
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: object) -> Any:
        """Start taking frames."""
        assert self._stream
        self._stream.set_active(True)
        depth = f", with depth from {self._stream.locator.inputs.depth.topic}" if self._stream.locator else ""
        lazily = " while someone listens" * self._stream.setup.settings.lazy
        self.get_logger().info(f"detecting on {self._stream.input.topic}{lazily}{depth}")
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: object) -> Any:
        """Stop taking frames, and keep the model."""
        assert self._stream
        self._stream.set_active(False)
        return TransitionCallbackReturn.SUCCESS

    def release(self, _: object = None) -> Any:
        """Free all that configuring and activating took."""
        if self._stream:
            self._stream.close()
        self._stream = None
        return TransitionCallbackReturn.SUCCESS

    on_cleanup = on_shutdown = on_error = release

    def _survive_invalid_transitions(self) -> None:
        service = next(service for service in self.services if service.srv_type is ChangeState)
        change_state = service.callback

        def guarded(request: Any, response: Any) -> Any:
            try:
                return change_state(request, response)
            except rclpy_implementation.RCLError:
                self.get_logger().warning(f"transition {request.transition.id} is not possible from this state")
                response.success = False
                return response

        service.callback = guarded

    async def _change(self, changes: list[Any]) -> Any:
        """Apply all of the changes, or none."""
        try:
            values = parameters.checked(self, changes)
            if self._stream and values:
                return await self._change_running(self._stream, changes, values)
            return self.set_parameters_atomically(changes)
        # An error that left a service would end the node.
        except Exception as error:
            names = ", ".join(change.name for change in changes)
            self.get_logger().warning(f"the change of {names} is refused: {reason_of(error)}")
            return SetParametersResult(successful=False, reason=reason_of(error))

    async def _change_running(self, stream: Stream, changes: list[Any], values: Mapping[str, Any]) -> Any:
        old = stream.setup
        settings = parameters.read(self, self._default_model, values)
        slow = [
            name for name in values if not NODE[name].live and getattr(settings, name) != getattr(old.settings, name)
        ]
        for name in set(slow) - DETECTOR.keys():
            raise InputError(f"{name} is read when the node configures; deactivate and clean it up first")
        detector = old.detector
        # The same name may stand for new weights.
        if slow or "model" in values:
            self.get_logger().info(f"loading {settings.model}")
            detector = await self._setting.in_background(partial(load_detector, settings, stream.last_frame))
        try:
            if stream is not self._stream:
                raise DetectorError("the node was cleaned up while the model loaded")
            setup = Setup.of(detector, settings, self._tracker)
            result = self.set_parameters_atomically(changes)
            if result.successful:
                done = stream.change(setup)
                if not done.is_set():
                    await self._setting.in_background(done.wait)
            return result
        finally:
            for unused in {old.detector, detector} - {stream.setup.detector}:
                unused.close()

    def _report(self) -> None:
        if not (stream := self._stream):
            return
        name = self.get_fully_qualified_name()[1:]
        inactive = None if stream.active else "inactive"
        trouble = inactive or self._trouble(stream.input)
        statuses = [stream.health.report(f"{name}: detection", trouble, stream.is_awake())]
        if locator := stream.locator:
            trouble = inactive or self._trouble(locator.inputs.depth)
            statuses.append(locator.health.report(f"{name}: 3D", trouble, locator.is_awake()))
        report = DiagnosticArray(status=statuses)
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(report)

    def _trouble(self, camera: ImageInput) -> str | None:
        """Why it is silent, which is logged when it changes."""
        trouble = camera.trouble()
        if trouble and trouble != self._troubles.get(camera.topic):
            self.get_logger().warning(trouble)
        self._troubles[camera.topic] = trouble
        return trouble
