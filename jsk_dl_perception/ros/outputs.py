"""The output topics of a detector node.

To add one, add an `OutputTopic` to OPTIONAL_TOPICS here, or in depth/outputs.py if it needs 3D, and list it in
docs/nodes.md. It is then advertised, computed only while it has a subscriber, and wakes a lazy node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionClass, VisionInfo

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.ros.messages import image_message, jpeg_message, serialize_detections

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class OutputTopic(Generic[_Result]):
    """A topic that has one message for each frame."""

    name: str
    message_type: Any
    #: Returns the message for a frame's result, as an object or already serialised.
    build: Callable[[_Result], Any]
    queue_depth: int = 1


@dataclass(frozen=True)
class FrameResult:
    """A frame with its detections. What several topics need is a cached property, so that it is computed once."""

    frame: Frame
    found: Detections
    header: Header

    @cached_property
    def overlay(self) -> Pixels:
        """The frame with the detections drawn on it."""
        return draw_detections(self.frame, self.found)


DETECTIONS_TOPIC: OutputTopic[FrameResult] = OutputTopic(
    "~/detections", Detection2DArray, lambda result: serialize_detections(result.found, result.header), queue_depth=10
)
OPTIONAL_TOPICS: list[OutputTopic[FrameResult]] = [
    OutputTopic("~/image", Image, lambda result: image_message(result.overlay, result.header)),
    OutputTopic("~/image/compressed", CompressedImage, lambda result: jpeg_message(result.overlay, result.header)),
]


class ResultPublishers(Generic[_Result]):
    """Publishes a topic of detections and optional topics. All are reliable, which suits every subscriber."""

    def __init__(self, node: Node, detections: OutputTopic[_Result], optional: Sequence[OutputTopic[_Result]]) -> None:
        self._node = node
        self._detections = detections
        self._optional = optional
        self._publishers = {
            topic.name: node.create_publisher(topic.message_type, topic.name, topic.queue_depth)
            for topic in (detections, *optional)
        }

    def has_subscribers(self) -> bool:
        """Return whether any of the topics has a subscriber."""
        return any(publisher.get_subscription_count() for publisher in self._publishers.values())

    def publish_detections(self, result: _Result) -> None:
        """Publish a frame's detections."""
        self._publishers[self._detections.name].publish(self._detections.build(result))

    def publish_optional(self, result: _Result) -> None:
        """Build and publish a frame's message for each optional topic that has a subscriber."""
        for topic in self._optional:
            publisher = self._publishers[topic.name]
            if publisher.get_subscription_count():
                publisher.publish(topic.build(result))

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)


class ModelInfoPublishers:
    """Publishes the two latched topics that say what the detections mean."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._label_info = node.create_publisher(LabelInfo, "~/label_info", LATCHED)
        self._vision_info = node.create_publisher(VisionInfo, "~/vision_info", LATCHED)
        self._published: tuple[str, Sequence[str], float] | None = None

    def publish(self, model: str, label_names: Sequence[str], score_thresh: float) -> None:
        """Publish both topics, unless nothing has changed."""
        if self._published == (model, label_names, score_thresh):
            return
        self._published = (model, label_names, score_thresh)
        header = Header(stamp=self._node.get_clock().now().to_msg())
        classes = [VisionClass(class_id=index, class_name=name) for index, name in enumerate(label_names)]
        self._label_info.publish(LabelInfo(header=header, class_map=classes, threshold=score_thresh))
        labels_topic = self._label_info.topic_name
        self._vision_info.publish(VisionInfo(header=header, method=model, database_location=labels_topic))

    def close(self) -> None:
        """Withdraw the topics."""
        self._node.destroy_publisher(self._label_info)
        self._node.destroy_publisher(self._vision_info)
