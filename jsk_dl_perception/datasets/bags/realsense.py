"""The bags that librealsense and its Viewer write, which are ROS 1 files that follow few of ROS's conventions.

Every image has the same frame_id, which is a version number. A stream's calibration and extrinsics are on topics of
their own below the stream's name, lens models have librealsense's names, and depth need not be in millimetres.
"""

import math
import re
import struct
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import make_header, make_message, stamp_and_frame_id
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.images.encodings import view_rows

_IMAGE_TOPIC = re.compile(r"(?P<path>(?P<sensor>/device_\d+/sensor_\d+)/(?P<stream>\w+))/image/data")
# As the camera's ROS driver names them.
_LENS_MODELS = {
    "Brown Conrady": "plumb_bob",
    "Modified Brown Conrady": "plumb_bob",
    "Inverse Brown Conrady": "plumb_bob",
    "Kannala Brandt4": "equidistant",
}
# In a ROS 1 file, an image with this frame_id ends with the metres that one step of depth stands for.
_VERSION_WITH_UNIT = "1"
_UNIT = struct.Struct("<f")
_MILLIMETRE = 0.001


def is_realsense(image_topic: Topic) -> bool:
    """Return whether the topic is named as librealsense names a stream's images."""
    return bool(_IMAGE_TOPIC.fullmatch(image_topic.name))


def camera_info_topic(image_topic: Topic) -> str:
    """Return the topic of a stream's calibration."""
    return f"{_part(image_topic, 'path')}/info/camera_info"


def with_ros_lens_model(camera_info: Any) -> Any:
    """Return a CameraInfo with ROS's name for its distortion model. Any other camera's stays as it is."""
    model = camera_info.distortion_model
    return replace(camera_info, distortion_model=_LENS_MODELS.get(model, model))


class DepthStream:
    """Turns a depth stream into what a ROS driver would send beside the images of `colour`."""

    def __init__(self, bag: Bag, depth: Topic, colour: Topic) -> None:
        self._topic = depth
        self._unit = _recorded_unit(bag, depth)
        #: The TransformStamped from the depth camera to the colour camera. None if the bag lacks the extrinsics.
        self.transform = _depth_to_colour(bag, depth, colour)

    def convert(self, image: Any, record: bytes) -> Any:
        """Return a record's image in a frame of its own, and in millimetres or metres. Raises InputError if bad."""
        stamp, frame_id = stamp_and_frame_id(image)
        unit = self._unit
        if self._topic.ros1 and frame_id == _VERSION_WITH_UNIT:
            unit = _UNIT.unpack(record[-_UNIT.size :])[0] or unit
        if self.transform:
            image = replace(image, header=make_header(stamp, self.transform.child_frame_id))
        if image.encoding not in ("mono16", "16UC1") or math.isclose(unit, _MILLIMETRE, rel_tol=1e-4):
            return image
        shape = (image.height, image.width, 1)
        steps = view_rows(image.data, shape, np.dtype("<u2"), image.step, encoding=image.encoding, height=image.height)
        metres = (steps * unit).astype("<f4")
        return replace(image, encoding="32FC1", step=image.width * metres.itemsize, data=metres.ravel().view(np.uint8))


def _part(image_topic: Topic, name: str) -> str:
    match = _IMAGE_TOPIC.fullmatch(image_topic.name)
    assert match
    return match[name]


def _first_message(bag: Bag, message_type: str, name_pattern: str) -> Any:
    topics = (topic for topic in bag.topics([message_type]) if re.fullmatch(name_pattern, topic.name))
    return next((message for topic in topics for _, message in bag.messages(topic)), None)


def _recorded_unit(bag: Bag, depth: Topic) -> float:
    option = _first_message(bag, "std_msgs/msg/Float32", f"{_part(depth, 'sensor')}/option/Depth[ _]Units/value")
    return float(option.data) if option else _MILLIMETRE


def _extrinsics(bag: Bag, image_topic: Topic) -> Pose | None:
    """Return the transform from the device's reference stream to this one, which is the reverse of TF's way."""
    transform = _first_message(bag, "geometry_msgs/msg/Transform", rf"{_part(image_topic, 'path')}/tf/\d+")
    if transform is None:
        return None
    rotation = transform.rotation
    translation = transform.translation
    return Pose((rotation.x, rotation.y, rotation.z, rotation.w), (translation.x, translation.y, translation.z))


def _depth_to_colour(bag: Bag, depth: Topic, colour: Topic) -> Any:
    to_depth = _extrinsics(bag, depth)
    to_colour = _extrinsics(bag, colour)
    image = next((message for _, message in bag.messages(colour)), None)
    if to_depth is None or to_colour is None or image is None:
        return None
    (translation,) = to_colour.apply(to_depth.apply_inverse(np.zeros((1, 3))))
    rotation_vector = cv2.Rodrigues(to_colour.matrix @ to_depth.matrix.T)[0].ravel()
    angle = float(np.linalg.norm(rotation_vector))
    # This is sin(angle / 2) / angle, also at 0.
    scale = np.sinc(angle / math.tau) / 2
    transform = make_message(
        "geometry_msgs/Transform",
        make_message("geometry_msgs/Vector3", *translation),
        make_message("geometry_msgs/Quaternion", *(rotation_vector * scale), math.cos(angle / 2)),
    )
    header = make_header(0, image.header.frame_id)
    return make_message("geometry_msgs/TransformStamped", header, _part(depth, "stream"), transform)
