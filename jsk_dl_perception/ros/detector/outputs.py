"""The topics on which a detector node gives its results."""

from collections.abc import Sequence

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionInfo

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.drawing import draw
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.ros.cdr import serialise_detections
from jsk_dl_perception.ros.messages import image_message, jpeg_message, labels_message

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Outputs:
    """All are reliable, which suits every subscriber."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._detections = node.create_publisher(Detection2DArray, "~/detections", 10)
        self._overlay = node.create_publisher(Image, "~/image", 1)
        self._jpeg = node.create_publisher(CompressedImage, "~/image/compressed", 1)
        self._labels = node.create_publisher(LabelInfo, "~/label_info", LATCHED)
        self._info = node.create_publisher(VisionInfo, "~/vision_info", LATCHED)
        self._described: object = None

    def is_heard(self) -> bool:
        """Whether any topic that needs frames has a subscriber."""
        return any(each.get_subscription_count() for each in (self._detections, self._overlay, self._jpeg))

    def describe(self, model: str, names: Sequence[str], score_thresh: float) -> None:
        """Publish what the detections mean, if that has changed."""
        if self._described != (model, names, score_thresh):
            self._described = model, names, score_thresh
            header = Header(stamp=self._node.get_clock().now().to_msg())
            self._labels.publish(labels_message(names, score_thresh, header))
            self._info.publish(VisionInfo(header=header, method=model, database_location=self._labels.topic_name))

    def publish(self, found: Detections, header: Header) -> None:
        """Publish a frame's detections."""
        self._detections.publish(serialise_detections(found, header))

    def publish_overlay(self, frame: Frame, found: Detections, header: Header) -> None:
        """Draw the detections on their frame, if anyone is looking."""
        forms = (self._overlay, image_message), (self._jpeg, jpeg_message)
        if watched := [(publisher, form) for publisher, form in forms if publisher.get_subscription_count()]:
            picture = draw(frame, found)
            for publisher, form in watched:
                publisher.publish(form(picture, header))

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in (self._detections, self._overlay, self._jpeg, self._labels, self._info):
            self._node.destroy_publisher(publisher)
