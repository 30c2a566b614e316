"""The detector node: its lifecycle and its parameters."""

from dataclasses import dataclass
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

from ..detector import Detector
from ..errors import DetectorError, InputError
from ..models.names import class_ids
from ..settings import DETECTOR, NODE, mistyped
from . import parameters
from .health import Health
from .outputs import Outputs
from .stream import Stream

_REPORT_SECONDS = 1.0
# Reports must not stop with a paused simulation.
_STEADY = Clock(clock_type=ClockType.STEADY_TIME)


@dataclass(frozen=True)
class _Configured:
    detector: Detector
    outputs: Outputs
    health: Health


class DetectorNode(LifecycleNode):  # type: ignore[misc]
    """Configuring loads the model, and activating subscribes to the camera."""

    def __init__(self, name: str, model: str) -> None:
        super().__init__(name)
        self._default_model = model
        self._configured: _Configured | None = None
        self._stream: Stream | None = None
        self._trouble: str | None = None
        #: Why the last `configure` failed.
        self.failure: Exception | None = None
        parameters.declare(self, model)
        for warning in mistyped(self._parameter_overrides):
            self.get_logger().warning(warning)
        self.add_on_set_parameters_callback(self._on_parameters)
        self._survive_invalid_transitions()
        # diagnostic_updater is not used: its timer stops with a paused simulation clock.
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_timer(_REPORT_SECONDS, self._report, clock=_STEADY)

    def settings(self) -> dict[str, Any]:
        """The parameters' checked values."""
        return parameters.read(self, self._default_model)

    def on_configure(self, _: object) -> Any:
        """Load the model and advertise the outputs."""
        try:
            settings = self.settings()
            self.get_logger().info(f"loading {settings['model']}")
            detector = Detector(**{name: settings[name] for name in DETECTOR})
            self._configured = _Configured(detector, Outputs(self), Health(settings["model"], detector))
            self._configured.outputs.describe(settings["model"], detector)
        # rclpy would swallow it without a word.
        except Exception as error:
            self.failure = error
            self.get_logger().error(str(error) if isinstance(error, DetectorError) else repr(error))
            self.release()
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: object) -> Any:
        """Start taking frames."""
        parts = self._configured
        assert parts
        self._stream = Stream(self, parts.detector, parts.outputs, parts.health, self.settings()["max_rate"])
        self.get_logger().info(f"detecting on {self._stream.input.topic}")
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: object) -> Any:
        """Stop taking frames, and keep the model."""
        if self._stream:
            self._stream.close()
        self._stream = None
        return TransitionCallbackReturn.SUCCESS

    def release(self, state: object = None) -> Any:
        """Free all that configuring and activating took."""
        self.on_deactivate(state)
        if self._configured:
            self._configured.detector.close()
            self._configured.outputs.close()
        self._configured = None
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

    def _on_parameters(self, changes: list[Any]) -> SetParametersResult:
        try:
            values = {change.name: NODE[change.name].parse(change.value) for change in changes if change.name in NODE}
            if self._configured:
                self._apply(self._configured, values)
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    def _apply(self, parts: _Configured, values: dict[str, Any]) -> None:
        # All checks come first, so that a change is applied whole or not at all.
        current = self.settings()
        for name, value in values.items():
            if not NODE[name].live and value != current[name]:
                raise InputError(f"{name} is read when the node configures; deactivate and clean it up first")
        class_ids(values.get("classes") or [], parts.detector.label_names)
        for name in values.keys() & DETECTOR.keys():
            if NODE[name].live:
                setattr(parts.detector, name, values[name])
        if "max_rate" in values and self._stream:
            self._stream.mailbox.limit(values["max_rate"])
        if "score_thresh" in values:
            parts.outputs.describe(current["model"], parts.detector)

    def _report(self) -> None:
        if self._configured is None:
            return
        trouble = self._stream.input.trouble() if self._stream else None
        if trouble and trouble != self._trouble:
            self.get_logger().warning(trouble)
        self._trouble = trouble
        name = f"{self.get_fully_qualified_name()[1:]}: detection"
        report = DiagnosticArray(status=[self._configured.health.report(name, trouble if self._stream else "inactive")])
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(report)
