"""The detector node: its lifecycle, changes of its parameters, and its reports on /diagnostics."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.parameter import Parameter

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.ros.detector.detect_once import DetectOnceService
from jsk_dl_perception.ros.detector.parameters import AsyncParameterServices, SettingParameters, check_changes
from jsk_dl_perception.ros.detector.stream import DetectionStream, StreamConfig
from jsk_dl_perception.ros.detector.unused import unused_input_warnings
from jsk_dl_perception.ros.diagnostics import Losses, describe_error
from jsk_dl_perception.ros.discovery import finding_all_local_processes
from jsk_dl_perception.ros.inputs.subscription import ImageSubscription
from jsk_dl_perception.settings import DETECTOR, NODE, NodeSettings
from jsk_dl_perception.tracking.tracker import Tracker

_REPORT_SECONDS = 1.0
_LOSS_LOG_SECONDS = 60.0
# Reports must not stop with a paused simulation.
_STEADY_CLOCK = Clock(clock_type=ClockType.STEADY_TIME)


class DetectorNode(LifecycleNode):  # type: ignore[misc]
    """A lifecycle node. Configuring loads the model, and activating subscribes to the camera.

    It needs an `InputExecutor`.
    """

    def __init__(self, name: str, default_model: str) -> None:
        with finding_all_local_processes():
            super().__init__(name)
        #: Why the last `configure` failed.
        self.configure_error: Exception | None = None
        self._tracker = Tracker()
        self._stream: DetectionStream | None = None
        # By topic: why it was silent at the last report.
        self._silence_reasons: dict[str, str | None] = {}
        # By topic: when its lost frames were last logged.
        self._losses_logged_at: dict[str, float] = {}
        self._unserved_warnings: list[str] = []
        self._setting_parameters = SettingParameters(self, default_model)
        for warning in unused_input_warnings(self):
            self.get_logger().warning(warning)
        self._async_services = AsyncParameterServices(self, self._change_parameters)
        self._calls = DetectOnceService(self, self._on_call)
        self._refuse_invalid_transitions()
        # diagnostic_updater is not used: its timer stops with a paused simulation clock.
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_timer(_REPORT_SECONDS, self._publish_diagnostics, clock=_STEADY_CLOCK)

    def settings(self) -> NodeSettings:
        """Return the parameters' checked values. Raises InputError for a bad one."""
        return self._setting_parameters.read(changes={})

    def on_configure(self, _: object) -> TransitionCallbackReturn:
        """Load the model and advertise the outputs."""
        try:
            settings = self.settings()
            self.get_logger().info(f"loading {settings.model}")
            with ExitStack() as on_failure:
                detector = on_failure.enter_context(_load_detector(settings))
                self._stream = DetectionStream(self, self._stream_config(detector, settings), self._calls)
                on_failure.pop_all()
            self._setting_parameters.show_thresholds(detector.model_info.thresholds)
        # rclpy would swallow it without a word.
        except Exception as error:
            self.configure_error = error
            self.get_logger().error(describe_error(error))
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: object) -> TransitionCallbackReturn:
        """Start taking frames."""
        stream = self._stream
        assert stream
        stream.set_active(True)
        message = f"detecting on {stream.camera.topic}"
        if stream.config.settings.on_demand:
            message += " when ~/detect_once is called"
        elif stream.config.settings.lazy:
            message += " while someone listens"
        if stream.locator:
            message += f", with depth from {stream.locator.inputs.depth.topic}"
        self.get_logger().info(message)
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: object) -> TransitionCallbackReturn:
        """Stop taking frames, and keep the model."""
        assert self._stream
        self._stream.set_active(False)
        return TransitionCallbackReturn.SUCCESS

    def release(self, _: object = None) -> TransitionCallbackReturn:
        """Free all that configuring and activating took."""
        if self._stream:
            self._stream.close()
        self._stream = None
        return TransitionCallbackReturn.SUCCESS

    on_cleanup = release
    on_shutdown = release
    on_error = release

    def _on_call(self) -> str | None:
        """Get ready for a call of `~/detect_once`. Return why it cannot be served, or None."""
        if not (self._stream and self._stream.active):
            return "the node is not active"
        self._stream.update_subscriptions()
        return None

    def _refuse_invalid_transitions(self) -> None:
        """Have `change_state` answer an impossible transition with a failure. rclpy's error would end the node."""
        service = next(service for service in self.services if service.srv_type is ChangeState)
        change_state = service.callback

        def guarded_change_state(request: Any, response: Any) -> Any:
            try:
                return change_state(request, response)
            except rclpy_implementation.RCLError:
                self.get_logger().warning(f"transition {request.transition.id} is not possible from this state")
                response.success = False
                return response

        service.callback = guarded_change_state

    def _stream_config(self, detector: Detector, settings: NodeSettings) -> StreamConfig:
        """Return a stream's config. Raises InputError if the settings' names or classes do not suit the model."""
        if settings.publish_tf and not (settings.track and settings.depth):
            self.get_logger().warning("publish_tf has no effect without both track and depth")
        if settings.on_demand and settings.track_thresh is None:
            # No next frame will show that an object is steady.
            score_thresh = detector.model_info.thresholds.resolve_score(settings.score_thresh)
            settings = replace(settings, track_thresh=score_thresh)
        return StreamConfig(FrameProcessor(detector, settings, self._tracker, settings.priority), settings)

    async def _change_parameters(self, changes: list[Parameter]) -> SetParametersResult:
        """Apply all of the changes, or none."""
        try:
            values = check_changes(self, changes)
            if self._stream and values:
                return await self._reconfigure(self._stream, changes, values)
            return self._setting_parameters.write(changes)
        # An error that left a service would end the node.
        except Exception as error:
            names = ", ".join(change.name for change in changes)
            self.get_logger().warning(f"the change of {names} is refused: {describe_error(error)}")
            return SetParametersResult(successful=False, reason=describe_error(error))

    async def _reconfigure(
        self, stream: DetectionStream, changes: list[Parameter], values: Mapping[str, object]
    ) -> SetParametersResult:
        """Switch the stream to new settings between two frames. The old ones go on while a model or prompts load."""
        old = stream.config
        settings = self._setting_parameters.read(values)
        detector = old.detector
        if _needs_reload(old, settings, values):
            self.get_logger().info(f"loading {settings.model}")
            detector = await self._async_services.in_background(partial(_load_detector, settings, stream.last_frame))
        try:
            config = self._stream_config(detector, settings)
            params = config.processor.params
            if detector is old.detector and params.prompts != old.processor.params.prompts:
                await self._async_services.in_background(partial(detector.encode_prompts, params))
            if stream is not self._stream:
                raise DetectorError("the node was cleaned up while the model loaded")
            result = self._setting_parameters.write(changes)
            if result.successful:
                old_config_unused = stream.set_config(config)
                self._setting_parameters.show_thresholds(detector.model_info.thresholds)
                if not old_config_unused.is_set():
                    await self._async_services.in_background(old_config_unused.wait)
            return result
        finally:
            for unused in {old.detector, detector} - {stream.config.detector}:
                unused.close()

    def _publish_diagnostics(self) -> None:
        stream = self._stream
        if not stream:
            return
        name = self.get_fully_qualified_name().removeprefix("/")
        warning = self._check_silence(stream.camera) if stream.active else "inactive"
        statuses = [
            stream.diagnostics.report(
                f"{name}: detection", warning, stream.wants_frames(), self._check_losses(stream.camera)
            )
        ]
        if locator := stream.locator:
            warning = self._check_silence(locator.inputs.depth) if stream.active else "inactive"
            statuses.append(
                locator.diagnostics.report(
                    f"{name}: 3D", warning, locator.wants_depth(), self._check_losses(locator.inputs.depth)
                )
            )
        self._calls.fail_overdue("; ".join(each.message for each in statuses if each.level != DiagnosticStatus.OK))
        report = DiagnosticArray(status=statuses)
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(report)
        self._warn_of_unserved_topics(stream)

    def _warn_of_unserved_topics(self, stream: DetectionStream) -> None:
        """Log each new warning. The status stays OK, since a recorder of all topics subscribes to these too."""
        warnings = stream.explain_unserved()
        for warning in warnings:
            if warning not in self._unserved_warnings:
                self.get_logger().warning(warning)
        self._unserved_warnings = warnings

    def _check_losses(self, camera: ImageSubscription) -> Losses:
        """Return a camera's lost frames, and log new ones now and then."""
        warning = camera.losses.explain_new_losses()
        now = time.monotonic()
        if warning and now >= self._losses_logged_at.get(camera.topic, -math.inf) + _LOSS_LOG_SECONDS:
            self._losses_logged_at[camera.topic] = now
            self.get_logger().warning(warning)
        # A topic that is throttled on purpose has gaps in its stamps too.
        return Losses(camera.losses.count, None if camera.losses.is_estimate else warning)

    def _check_silence(self, camera: ImageSubscription) -> str | None:
        """Return why a camera is silent, if it is, and log the reason when it changes."""
        reason = camera.explain_silence()
        if reason and reason != self._silence_reasons.get(camera.topic):
            self.get_logger().warning(reason)
        self._silence_reasons[camera.topic] = reason
        return reason


def _needs_reload(old: StreamConfig, new: NodeSettings, given: Mapping[str, object]) -> bool:
    """Return whether the given settings need the model loaded again. Raises InputError for one that cannot change."""
    not_live = [name for name in given if not NODE[name].live and getattr(new, name) != getattr(old.settings, name)]
    if "label_names" in not_live and old.detector.model_info.prompt_limits:
        not_live.remove("label_names")
    for name in not_live:
        if name not in DETECTOR:
            raise InputError(f"{name} is read when the node configures; deactivate and clean it up first")
    # The same name may stand for new weights.
    return bool(not_live) or "model" in given


def _load_detector(settings: NodeSettings, warm_up_frame: Frame | None = None) -> Detector:
    """Load a model. A `warm_up_frame` also has it do what such a frame needs, such as a load for its shape."""
    with ExitStack() as on_failure:
        detector = on_failure.enter_context(Detector.from_settings(settings))
        if warm_up_frame:
            detector.detect(warm_up_frame.pixels, warm_up_frame.layout)
        on_failure.pop_all()
    return detector
