"""The topics on which a node gives its boxes in space."""

from collections.abc import Iterator

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.images.drawing import caption_words, class_colour
from jsk_dl_perception.ros.cdr import serialise_detections_3d

# Each array replaces the last. This only clears RViz after the node has stopped.
_LIFETIME_SECONDS = 5
# The height of a caption, as a share of its box's longest side, and at least in metres.
_TEXT_SHARE = 0.1
_LEAST_TEXT = 0.03


class SolidOutputs:
    """Both are reliable."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._detections = node.create_publisher(Detection3DArray, "~/detections_3d", 10)
        self._markers = node.create_publisher(MarkerArray, "~/markers", 1)

    def is_heard(self) -> bool:
        """Whether either has a subscriber."""
        return bool(self._detections.get_subscription_count() or self._markers.get_subscription_count())

    def publish(self, found: Detections, header: Header) -> None:
        """Publish a frame's boxes, and their markers if anyone is looking."""
        self._detections.publish(serialise_detections_3d(found, header))
        if self._markers.get_subscription_count():
            markers = [Marker(header=header, action=Marker.DELETEALL), *_markers(found, header)]
            self._markers.publish(MarkerArray(markers=markers))

    def close(self) -> None:
        """Withdraw the topics."""
        for publisher in (self._detections, self._markers):
            self._node.destroy_publisher(publisher)


def _markers(found: Detections, header: Header) -> Iterator[Marker]:
    ids = found.track_id_list()
    for index, centre, size, (x, y, z, w) in found.boxes_3d():
        box = Marker(header=header, ns="boxes", id=index, type=Marker.CUBE)
        text = Marker(header=header, ns="captions", id=index, type=Marker.TEXT_VIEW_FACING)
        box.scale.x, box.scale.y, box.scale.z = size
        turn = box.pose.orientation
        turn.x = x
        turn.y = y
        turn.z = z
        turn.w = w
        # RViz draws a space several letters wide.
        text.text = "\n".join(caption_words(found.labels[index], found.scores[index], ids[index]))
        text.scale.z = max(_LEAST_TEXT, _TEXT_SHARE * max(size))
        # Up, in the image, is towards -y.
        up = np.array([[0, -size[1] / 2 - 2 * text.scale.z, 0]])
        above = (Pose((x, y, z, w)).apply(up)[0] + centre).tolist()
        blue, green, red = (part / 255 for part in class_colour(int(found.class_ids[index])))
        for marker, place, alpha in ((box, centre, 0.4), (text, above, 1.0)):
            marker.pose.position.x, marker.pose.position.y, marker.pose.position.z = place
            marker.color.r = red
            marker.color.g = green
            marker.color.b = blue
            marker.color.a = alpha
            marker.lifetime.sec = _LIFETIME_SECONDS
            yield marker
