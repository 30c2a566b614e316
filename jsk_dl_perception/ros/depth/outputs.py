"""The 3D output topics of a detector node. ros/outputs.py says how to add one."""

import math
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from geometry_msgs.msg import Point, Quaternion, TransformStamped, Vector3
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Floats, Pose
from jsk_dl_perception.geometry3d.points import object_points
from jsk_dl_perception.geometry3d.sampling import DepthView
from jsk_dl_perception.images.drawing import caption_words, class_colour
from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.ros.depth.transforms import track_frame_id
from jsk_dl_perception.ros.messages import keypoints_message, points_message, serialize_detections_3d
from jsk_dl_perception.ros.outputs import RESULT_QUEUE_DEPTH, Need, OutputTopic
from jsk_dl_perception.tracking.states import Motions

# Each array replaces the last. This only clears RViz after the node has stopped.
_LIFETIME_SECONDS = 5
_CUBE_ALPHA = 0.4
# The height of a caption's letters, as a share of its box's longest side, and at least in metres.
_TEXT_HEIGHT_SHARE = 0.1
_MIN_TEXT_HEIGHT = 0.03
# An arrow's shaft, as a share of its length. A slower track, in m/s, has no arrow.
_ARROW_WIDTH_SHARE = 0.05
_MIN_ARROW_SPEED = 0.01
# Each track of a frame is a message of its own.
_TRACK_QUEUE_DEPTH = 1000
_UNKNOWN_VARIANCE = 1e6


class LocatedResult(NamedTuple):
    """A frame's detections with their 3D boxes. The header names the TF frame of the boxes."""

    found: Detections
    header: Header
    view: DepthView
    is_upright: bool
    #: The colour image, if `~/points` had a subscriber when it was detected.
    frame: Frame | None
    node_name: str
    #: The tracks' positions and velocities. None without tracking.
    motions: Motions | None = None


def _markers_message(result: LocatedResult) -> MarkerArray:
    """Return a cube and a caption for each 3D box and an arrow for each track, after a marker that clears the last."""
    found = result.found
    header = result.header
    track_ids = found.track_id_list()
    markers = [Marker(header=header, action=Marker.DELETEALL)]
    for index, centre, size, (x, y, z, w) in found.boxes_3d():
        colour = class_colour(int(found.class_ids[index]))

        cube = Marker(header=header, ns="boxes", id=index, type=Marker.CUBE)
        cube.scale.x, cube.scale.y, cube.scale.z = size
        cube.pose.orientation = Quaternion(x=x, y=y, z=z, w=w)
        _place_marker(cube, centre, colour, _CUBE_ALPHA)

        caption = Marker(header=header, ns="captions", id=index, type=Marker.TEXT_VIEW_FACING)
        # RViz draws a space several letters wide.
        caption.text = "\n".join(caption_words(found.labels[index], found.scores[index], track_ids[index]))
        caption.scale.z = max(_MIN_TEXT_HEIGHT, _TEXT_HEIGHT_SHARE * max(size))
        # A box on the surface has the camera's axes, in which up is towards -y.
        up = np.array([(0, 0, 1) if result.is_upright else (0, -1, 0)])
        above_cube = Pose((x, y, z, w)).apply(up * (np.divide(size, 2) + 2 * caption.scale.z))[0] + centre
        _place_marker(caption, above_cube.tolist(), colour, alpha=1.0)
        markers += [cube, caption]
    return MarkerArray(markers=[*markers, *_arrows(result)])


def _arrows(result: LocatedResult) -> Iterator[Marker]:
    """Yield an arrow from each moving track to where it will be in a second."""
    motions = result.motions
    if motions is None:
        return
    rows = zip(motions.indices.tolist(), motions.positions.tolist(), motions.velocities.tolist(), strict=True)
    for index, position, (x, y, z) in rows:
        speed = math.hypot(x, y, z)
        if speed >= _MIN_ARROW_SPEED:
            arrow = Marker(header=result.header, ns="velocities", id=index, type=Marker.ARROW)
            arrow.points = [Point(), Point(x=x, y=y, z=z)]
            arrow.scale.x = _ARROW_WIDTH_SHARE * speed
            arrow.scale.y = 2 * arrow.scale.x
            _place_marker(arrow, position, class_colour(int(result.found.class_ids[index])), alpha=1.0)
            yield arrow


def _place_marker(marker: Marker, position: Sequence[float], bgr: Sequence[int], alpha: float) -> None:
    """Set a marker's position, colour and lifetime."""
    marker.pose.position.x, marker.pose.position.y, marker.pose.position.z = position
    marker.color.b, marker.color.g, marker.color.r = (part / 255 for part in bgr)
    marker.color.a = alpha
    marker.lifetime.sec = _LIFETIME_SECONDS


def _keypoints_message(result: LocatedResult) -> PointCloud2 | None:
    found = result.found
    if found.keypoints is None or found.keypoints_3d is None:
        return None
    return keypoints_message(found.keypoints_3d, found.keypoints[..., 2], result.header)


def _points_message(result: LocatedResult) -> PointCloud2 | None:
    frame = result.frame
    if frame is None:
        return None
    cloud = object_points(result.found, result.view)
    columns, rows = cloud.pixels.T
    colours = frame.pixels[rows, columns][:, list(LAYOUTS[frame.layout].rgb_indices[::-1])]
    return points_message(cloud.points, colours, cloud.instances, result.header)


def _track_states(result: LocatedResult) -> list[Any] | None:
    """Return an Odometry for each track. A track's frame has the axes of the boxes' frame, so the twist is in both."""
    motions = result.motions
    if motions is None:
        return None
    messages = []
    for row, track_id in enumerate(motions.track_ids.tolist()):
        state = Odometry(header=result.header, child_frame_id=track_frame_id(result.node_name, track_id))
        position = state.pose.pose.position
        position.x, position.y, position.z = motions.positions[row].tolist()
        state.pose.covariance = _covariance(motions.position_covariances[row])
        velocity = state.twist.twist.linear
        velocity.x, velocity.y, velocity.z = motions.velocities[row].tolist()
        state.twist.covariance = _covariance(motions.velocity_covariances[row])
        messages.append(state)
    return messages


def _covariance(linear: Floats) -> Floats:
    """Return ROS's 36 numbers for a covariance [3, 3] of which the angular part is unknown."""
    matrix = _UNKNOWN_VARIANCE * np.eye(6)
    matrix[:3, :3] = linear
    return matrix.ravel()


def transforms_message(result: LocatedResult, motions: Motions) -> TFMessage:
    """Return a TF frame at each track's filtered position."""
    transforms = []
    for track_id, (x, y, z) in zip(motions.track_ids.tolist(), motions.positions.tolist(), strict=True):
        frame = TransformStamped(header=result.header, child_frame_id=track_frame_id(result.node_name, track_id))
        frame.transform.translation = Vector3(x=x, y=y, z=z)
        transforms.append(frame)
    return TFMessage(transforms=transforms)


DETECTIONS_3D_TOPIC: OutputTopic[LocatedResult] = OutputTopic(
    "~/detections_3d",
    Detection3DArray,
    lambda result: serialize_detections_3d(result.found, result.header),
    RESULT_QUEUE_DEPTH,
)
KEYPOINTS_3D_TOPIC: OutputTopic[LocatedResult] = OutputTopic(
    "~/keypoints_3d", PointCloud2, _keypoints_message, RESULT_QUEUE_DEPTH, Need.KEYPOINTS
)
POINTS_TOPIC: OutputTopic[LocatedResult] = OutputTopic("~/points", PointCloud2, _points_message, RESULT_QUEUE_DEPTH)
OPTIONAL_3D_TOPICS: list[OutputTopic[LocatedResult]] = [
    KEYPOINTS_3D_TOPIC,
    OutputTopic("~/markers", MarkerArray, _markers_message),
    POINTS_TOPIC,
]
# A ROS that has been cut down for a small image may lack it, and 3D should still work there.
if find_spec("nav_msgs"):
    from nav_msgs.msg import Odometry

    OPTIONAL_3D_TOPICS.insert(
        0, OutputTopic("~/track_states", Odometry, _track_states, _TRACK_QUEUE_DEPTH, Need.TRACKS)
    )
