"""The topics on which a detector node gives its results."""

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionInfo

from ..detector import Detections, Detector
from ..images.drawing import draw
from ..images.encodings import Frame
from .cdr import serialise_detections
from .messages import image_message, labels_message

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Outputs:
    """All are reliable, which suits every subscriber."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._detections = node.create_publisher(Detection2DArray, "~/detections", 10)
        self._overlay = node.create_publisher(Image, "~/image", 1)
        self._labels = node.create_publisher(LabelInfo, "~/label_info", LATCHED)
        self._info = node.create_publisher(VisionInfo, "~/vision_info", LATCHED)

    def describe(self, model: str, detector: Detector) -> None:
        """Publish what the detections mean."""
        header = Header(stamp=self._node.get_clock().now().to_msg())
        self._labels.publish(labels_message(detector.label_names, detector.score_thresh, header))
        self._info.publish(VisionInfo(header=header, method=model, database_location=self._labels.topic_name))

    def publish(self, found: Detections, header: Header) -> None:
        """Publish a frame's detections."""
        self._detections.publish(serialise_detections(found, header))

    def publish_overlay(self, frame: Frame, found: Detections, header: Header) -> None:
        """Draw the detections on their frame, if anyone is looking."""
        if self._overlay.get_subscription_count():
            self._overlay.publish(image_message(draw(frame, found), header))

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in (self._detections, self._overlay, self._labels, self._info):
            self._node.destroy_publisher(publisher)
