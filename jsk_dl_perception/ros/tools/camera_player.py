"""The player's 3D half: it publishes a bag's depth, calibration and TF before each frame, and awaits the 3D result."""

import re
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from rclpy.publisher import Publisher
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from tf2_msgs.msg import TFMessage

from jsk_dl_perception.datasets.bags.camera import TRANSPORT_SUFFIX, FrameInputs, RecordedCamera
from jsk_dl_perception.datasets.bags.messages import COMPRESSED_IMAGE, IMAGE_TYPES, make_message, serialize
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.ros.outputs import LATCHED, RESULT_QUEUE_DEPTH
from jsk_dl_perception.ros.tools.feeder import Feeder, find_answer
from jsk_dl_perception.settings import TOPICS, DepthSettings

_DEPTH_QUEUE_DEPTH = 5
_TF_QUEUE_DEPTH = 100
_RETRY_SECONDS = 1.0
# A node answers in far less, or reports the failure in its diagnostics.
_RESULT_TIMEOUT_SECONDS = 30.0
# If so many frames fail before any succeeds, though the bag has their inputs, then all will.
_MAX_FIRST_FAILURES = 10


def _ros2_name(topic: Topic) -> str:
    """Return the name under which a bag's topic is played. It is its own, as far as ROS 2 allows."""
    name = topic.name
    if topic.type not in IMAGE_TYPES:
        # A video is played as Images, which belong on the camera's base topic.
        name = TRANSPORT_SUFFIX.sub("", name)
    words = (re.sub(r"(?a)\W|^(?=\d)", "_", word) for word in name.split("/") if word)
    return "/" + "/".join(words)


class CameraPlayer:
    """Publishes what goes with a bag's colour images, from the node `feeder`.

    `results` is the list that the feeder's subscription to the 3D detections fills. Without depth it stays empty.
    """

    def __init__(self, feeder: Feeder, camera: RecordedCamera, results: list[Any]) -> None:
        self._camera = camera
        #: How many frames have had a 3D result.
        self.located = 0
        self._feeder = feeder
        self._results = results
        self._static = feeder.create_publisher(TFMessage, "/tf_static", LATCHED)
        self._dynamic = feeder.create_publisher(TFMessage, "/tf", _TF_QUEUE_DEPTH)
        self._calibrations = {
            topic: feeder.create_publisher(CameraInfo, _ros2_name(topic), LATCHED)
            for topic in {camera.camera_info, camera.depth_camera_info}
            if topic
        }
        self._depth: Publisher | None = None
        if camera.depth:
            message_type = CompressedImage if camera.depth.type == COMPRESSED_IMAGE else Image
            self._depth = feeder.create_publisher(message_type, _ros2_name(camera.depth), _DEPTH_QUEUE_DEPTH)
            feeder.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, RESULT_QUEUE_DEPTH)
        self._detector = ""
        self._settings = DepthSettings()
        self._latched_messages: dict[Publisher, Any] = {}
        self._detector_has_tf = False
        self._status = DiagnosticStatus()
        self._failure = ""
        self._sent = 0
        self._failed = 0
        self._forgotten_results = 0
        # Another program may give the transforms that the bag lacks, so they are hoped for while results come.
        self._last_awaited_came = True

    def topics(self) -> dict[str, str]:
        """Return the topics that are played, by the names of the detector's launch arguments."""
        recorded = {name: getattr(self._camera, name) for name in ("image", *TOPICS)}
        return {name: self._feeder.resolve_topic_name(_ros2_name(topic)) for name, topic in recorded.items() if topic}

    def connect(self, detections_topic: str, image: Publisher) -> None:
        """Ask the node that publishes this topic for its settings, and wait until it takes the colour and the depth."""

        def find_detector() -> bool:
            names = map(_node_name, self._feeder.get_publishers_info_by_topic(detections_topic))
            # DDS may know of a publisher before it knows whose it is.
            self._detector = next((name for name in names if "_UNKNOWN_" not in name), "")
            return bool(self._detector)

        self._feeder.poll_until(find_detector)
        names = ["target_frame", "depth_tolerance"]
        client = self._feeder.create_client(GetParameters, f"{self._detector}/get_parameters")
        answers: list[Any] = []
        while not answers:
            # DDS drops a request or its response until each side has discovered the other.
            if client.wait_for_service(_RETRY_SECONDS):
                client.call_async(GetParameters.Request(names=names)).add_done_callback(answers.append)
            self._feeder.spin_until(lambda: answers, _RETRY_SECONDS)
        values = map(parameter_value_to_python, answers[0].result().values)
        self._settings = DepthSettings.parse(dict(zip(names, values, strict=True)))
        self._feeder.poll_until(lambda: all(map(self._is_heard, filter(None, (image, self._depth)))))
        self._detector_has_tf = self._is_heard(self._dynamic)

    def send_inputs(self, frame: RecordedFrame) -> FrameInputs:
        """Publish all that the frame needs, before it goes out itself."""
        inputs = self._camera.inputs_for(frame.stamp, frame.time, frame.tag, self._settings.target_frame or "")
        if inputs.static_transforms:
            self._latch(self._static, _tf_message(inputs.static_transforms))
        self._catch_up_on_tf(or_else=inputs.transforms)
        for topic, calibration in inputs.calibrations.items():
            self._latch(self._calibrations[topic], calibration)
        if self._depth:
            for image in inputs.depth_images:
                self._depth.publish(serialize(image))
        self._sent += 1
        # An earlier frame may have had the same stamp.
        self._forgotten_results += len(self._results)
        self._results.clear()
        return inputs

    def await_result(self, frame: Any, inputs: FrameInputs) -> bool:
        """Wait for the 3D result of the frame that was sent last, if one is to be expected. Return whether it came.

        Raises DetectorError if the first frames all fail.
        """
        has_depth = inputs.depth_gap is not None and inputs.depth_gap <= self._settings.depth_tolerance
        if not has_depth or not (inputs.has_transforms or self._last_awaited_came):
            return False

        def is_over() -> bool:
            self._catch_up_on_tf(or_else=[])
            return bool(find_answer(self._results, frame)) or self._detector_is_done()

        self._feeder.poll_until(is_over, _RESULT_TIMEOUT_SECONDS)
        self._last_awaited_came = bool(find_answer(self._results, frame))
        if self._last_awaited_came:
            self.located += 1
        else:
            self._failed += 1
        if not self.located and self._failed >= _MAX_FIRST_FAILURES:
            raise DetectorError(f"the first {self._failed} frames with depth got no 3D result: {self._reason()}")
        return self._last_awaited_came

    def finish(self) -> None:
        """Raise DetectorError if no frame has had a 3D result."""
        if not self.located:
            self._feeder.spin_until(self._detector_is_done, _RESULT_TIMEOUT_SECONDS)
            raise DetectorError(f"no frame got a 3D result: {self._reason()}")

    def _latch(self, publisher: Publisher, message: Any) -> None:
        data = serialize(message)
        if self._latched_messages.get(publisher) != data:
            self._latched_messages[publisher] = data
            publisher.publish(data)

    def _catch_up_on_tf(self, or_else: list[Any]) -> None:
        """Publish the recent transforms if the detector has only now subscribed to them, and otherwise these."""
        transforms = or_else
        # Without a target frame it subscribes only once static transforms have not sufficed.
        if not self._detector_has_tf and self._is_heard(self._dynamic):
            self._detector_has_tf = True
            transforms = self._camera.transforms.recent()
        if transforms:
            # In one message, since a burst of them would overrun the listener's queue.
            self._dynamic.publish(serialize(_tf_message(transforms)))

    def _is_heard(self, publisher: Publisher) -> bool:
        """Return whether the detector has a subscription that fits the publisher. Other nodes may have one too."""
        if not publisher.get_subscription_count():
            return False
        return any(
            _node_name(each) == self._detector and each.topic_type.endswith(f"/{publisher.msg_type.__name__}")
            for each in self._feeder.get_subscriptions_info_by_topic(publisher.topic_name)
        )

    def _on_diagnostics(self, report: DiagnosticArray) -> None:
        for status in report.status:
            if f"/{status.name}" == f"{self._detector}: 3D":
                self._status = status
                if status.level == DiagnosticStatus.ERROR:
                    self._failure = status.message

    def _detector_is_done(self) -> bool:
        """Return whether the detector has reported on every frame, and all its results are here."""
        values = {pair.key: pair.value for pair in self._status.values}
        processed, dropped, failed = (int(values.get(f"frames_{key}", 0)) for key in ("processed", "dropped", "failed"))
        received = self._forgotten_results + len(self._results)
        return processed + dropped + failed >= self._sent and received >= processed

    def _reason(self) -> str:
        return self._failure or "the detector gave no reason"


def _node_name(endpoint: Any) -> str:
    """Return the full name of the node that has a publisher or a subscription."""
    return f"{endpoint.node_namespace.rstrip('/')}/{endpoint.node_name}"


def _tf_message(transforms: list[Any]) -> Any:
    return make_message("tf2_msgs/TFMessage", transforms)
