"""The output topics of a detector node.

To add one, add an `OutputTopic` to OPTIONAL_TOPICS here, or in depth/outputs.py if it needs 3D, and list it in
docs/nodes.md. It is then advertised, computed only while it has a subscriber, and wakes a lazy node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image, PointCloud2
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionClass, VisionInfo

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.images.drawing import draw_detections
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.skeletons import MIN_KEYPOINT_SCORE
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.ros.messages import image_message, jpeg_message, keypoints_message, serialize_detections
from jsk_dl_perception.settings import NodeSettings

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
#: The queue of the detections, and of the topics that are read together with them.
RESULT_QUEUE_DEPTH = 10
_Result = TypeVar("_Result")


class Need(Enum):
    """What only some models or settings give. A value is its name in the log."""

    MASKS = "masks"
    KEYPOINTS = "keypoints"
    TRACKS = "tracks"

    def explain_missing(self, settings: NodeSettings, detector: Detector) -> str | None:
        """Return why results do not have it, or None if they do."""
        if self is Need.TRACKS:
            return None if settings.track else "track is false"
        is_given = detector.model_info.has_masks if self is Need.MASKS else detector.keypoint_names is not None
        return None if is_given else f"the model {settings.model} has no {self.value}"


class Outcome(NamedTuple):
    """How a frame ended, as `~/detect_once` tells it."""

    success: bool
    message: str

    @classmethod
    def published(cls, count: int, header: Header) -> "Outcome":
        """Return that of a frame whose result has so many objects."""
        return cls(True, f"objects: {count}, stamp: {header.stamp.sec}.{header.stamp.nanosec:09d}")


@dataclass(frozen=True)
class OutputTopic(Generic[_Result]):
    """A topic that has messages for each frame."""

    name: str
    message_type: Any
    #: Returns the message for a frame's result, as an object or already serialised, or a list of messages. None if
    #: the result lacks what it `needs`, since an empty message would look like an empty scene.
    build: Callable[[_Result], Any]
    queue_depth: int = 1
    needs: Need | None = None


@dataclass(frozen=True)
class FrameResult:
    """A frame with its detections. What several topics need is a cached property, so that it is computed once."""

    frame: Frame
    found: Detections
    header: Header
    keypoint_names: Sequence[str] | None = None

    @cached_property
    def overlay(self) -> Pixels:
        """The frame with the detections drawn on it."""
        return draw_detections(self.frame, self.found, keypoint_names=self.keypoint_names)


def _instance_map(result: FrameResult) -> Image | None:
    masks = result.found.packed_masks
    return None if masks is None else image_message(masks.instance_map(), result.header, "32SC1")


def _class_map(result: FrameResult) -> Image | None:
    masks = result.found.packed_masks
    class_ids = result.found.class_ids.tolist()
    return None if masks is None else image_message(masks.instance_map(class_ids), result.header, "32SC1")


def _keypoints(result: FrameResult) -> PointCloud2 | None:
    keypoints = result.found.keypoints
    return None if keypoints is None else keypoints_message(keypoints[..., :2], keypoints[..., 2], result.header)


DETECTIONS_TOPIC: OutputTopic[FrameResult] = OutputTopic(
    "~/detections",
    Detection2DArray,
    lambda result: serialize_detections(result.found, result.header),
    RESULT_QUEUE_DEPTH,
)
OPTIONAL_TOPICS: list[OutputTopic[FrameResult]] = [
    OutputTopic("~/keypoints", PointCloud2, _keypoints, RESULT_QUEUE_DEPTH, Need.KEYPOINTS),
    OutputTopic("~/instance_map", Image, _instance_map, RESULT_QUEUE_DEPTH, Need.MASKS),
    OutputTopic("~/class_map", Image, _class_map, RESULT_QUEUE_DEPTH, Need.MASKS),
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
        # By topic: why there is nothing for it.
        self._unserved: dict[str, str] = {}

    def configure(self, settings: NodeSettings, detector: Detector) -> None:
        """Note which topics this model and these settings give nothing for."""
        self._unserved = {
            topic.name: reason
            for topic in self._optional
            if topic.needs and (reason := topic.needs.explain_missing(settings, detector))
        }

    def has_subscribers(self) -> bool:
        """Return whether any topic that is served has a subscriber."""
        return any(self.is_subscribed(name) for name in self._publishers if name not in self._unserved)

    def is_subscribed(self, name: str) -> bool:
        """Return whether this topic has a subscriber."""
        return name in self._publishers and bool(self._publishers[name].get_subscription_count())

    def explain_unserved(self) -> list[str]:
        """Return a warning for each topic whose subscribers wait in vain."""
        return [
            f"{self._publishers[name].topic_name} has a subscriber, but nothing is published there: {reason}"
            for name, reason in self._unserved.items()
            if self.is_subscribed(name)
        ]

    def publish_detections(self, result: _Result) -> None:
        """Publish a frame's detections."""
        self._publishers[self._detections.name].publish(self._detections.build(result))

    def publish_optional(self, result: _Result) -> None:
        """Build and publish a frame's message for each optional topic that has a subscriber."""
        for topic in self._optional:
            is_wanted = topic.name not in self._unserved and self.is_subscribed(topic.name)
            if is_wanted and (built := topic.build(result)) is not None:
                for message in built if isinstance(built, list) else [built]:
                    self._publishers[topic.name].publish(message)

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)


class ModelInfoPublishers:
    """Publishes the latched topics that say what the detections mean."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._label_info = node.create_publisher(LabelInfo, "~/label_info", LATCHED)
        self._vision_info = node.create_publisher(VisionInfo, "~/vision_info", LATCHED)
        self._keypoint_info = node.create_publisher(LabelInfo, "~/keypoint_info", LATCHED)
        self._published: object = None

    def publish(self, processor: FrameProcessor) -> None:
        """Publish the topics, unless nothing has changed."""
        model = processor.settings.model
        label_names = processor.params.label_names
        keypoint_names = processor.detector.keypoint_names
        content = (model, label_names, keypoint_names, processor.score_thresh)
        if content == self._published:
            return
        self._published = content
        header = Header(stamp=self._node.get_clock().now().to_msg())
        self._label_info.publish(_names_message(label_names, processor.score_thresh, header))
        self._keypoint_info.publish(_names_message(keypoint_names or (), MIN_KEYPOINT_SCORE, header))
        labels_topic = self._label_info.topic_name
        self._vision_info.publish(VisionInfo(header=header, method=model, database_location=labels_topic))

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in (self._label_info, self._keypoint_info, self._vision_info):
            self._node.destroy_publisher(publisher)


def _names_message(names: Sequence[str], threshold: float, header: Header) -> LabelInfo:
    entries = [VisionClass(class_id=index, class_name=name) for index, name in enumerate(names)]
    return LabelInfo(header=header, class_map=entries, threshold=threshold)
