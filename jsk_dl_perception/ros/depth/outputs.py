"""The 3D output topics of a detector node. ros/outputs.py says how to add one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.images.drawing import caption_words, class_colour
from jsk_dl_perception.ros.messages import keypoints_message, serialize_detections_3d
from jsk_dl_perception.ros.outputs import RESULT_QUEUE_DEPTH, ModelOutput, OutputTopic

# Each array replaces the last. This only clears RViz after the node has stopped.
_LIFETIME_SECONDS = 5
_CUBE_ALPHA = 0.4
# The height of a caption's letters, as a share of its box's longest side, and at least in metres.
_TEXT_HEIGHT_SHARE = 0.1
_MIN_TEXT_HEIGHT = 0.03


class LocatedResult(NamedTuple):
    """A frame's detections with their 3D boxes. The header names the TF frame of the boxes."""

    found: Detections
    header: Header


def _markers_message(result: LocatedResult) -> MarkerArray:
    """Return a cube and a caption for each 3D box, after a marker that clears the last frame's."""
    found, header = result
    track_ids = found.track_id_list()
    markers = [Marker(header=header, action=Marker.DELETEALL)]
    for index, centre, size, (x, y, z, w) in found.boxes_3d():
        colour = class_colour(int(found.class_ids[index]))

        cube = Marker(header=header, ns="boxes", id=index, type=Marker.CUBE)
        cube.scale.x, cube.scale.y, cube.scale.z = size
        cube.pose.orientation.x = x
        cube.pose.orientation.y = y
        cube.pose.orientation.z = z
        cube.pose.orientation.w = w
        _place_marker(cube, centre, colour, _CUBE_ALPHA)

        caption = Marker(header=header, ns="captions", id=index, type=Marker.TEXT_VIEW_FACING)
        # RViz draws a space several letters wide.
        caption.text = "\n".join(caption_words(found.labels[index], found.scores[index], track_ids[index]))
        caption.scale.z = max(_MIN_TEXT_HEIGHT, _TEXT_HEIGHT_SHARE * max(size))
        # Up, in the image, is towards -y.
        up = np.array([[0, -size[1] / 2 - 2 * caption.scale.z, 0]])
        above_cube = Pose((x, y, z, w)).apply(up)[0] + centre
        _place_marker(caption, above_cube.tolist(), colour, alpha=1.0)
        markers += [cube, caption]
    return MarkerArray(markers=markers)


def _place_marker(marker: Marker, position: Sequence[float], bgr: Sequence[int], alpha: float) -> None:
    """Set a marker's position, colour and lifetime."""
    marker.pose.position.x, marker.pose.position.y, marker.pose.position.z = position
    marker.color.b, marker.color.g, marker.color.r = (part / 255 for part in bgr)
    marker.color.a = alpha
    marker.lifetime.sec = _LIFETIME_SECONDS


def _keypoints_message(result: LocatedResult) -> PointCloud2 | None:
    found, header = result
    if found.keypoints is None or found.keypoints_3d is None:
        return None
    return keypoints_message(found.keypoints_3d, found.keypoints[..., 2], header)


DETECTIONS_3D_TOPIC: OutputTopic[LocatedResult] = OutputTopic(
    "~/detections_3d",
    Detection3DArray,
    lambda result: serialize_detections_3d(result.found, result.header),
    RESULT_QUEUE_DEPTH,
)
KEYPOINTS_3D_TOPIC: OutputTopic[LocatedResult] = OutputTopic(
    "~/keypoints_3d", PointCloud2, _keypoints_message, RESULT_QUEUE_DEPTH, ModelOutput.KEYPOINTS
)
OPTIONAL_3D_TOPICS: list[OutputTopic[LocatedResult]] = [
    KEYPOINTS_3D_TOPIC,
    OutputTopic("~/markers", MarkerArray, _markers_message),
]
