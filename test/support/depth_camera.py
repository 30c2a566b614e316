"""A colour and depth camera with its TF, in front of a node named `detector`."""

from array import array

import numpy as np
from geometry_msgs.msg import TransformStamped
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray

from support.depth_codecs import RAW_ENCODINGS, compressed_depth, raw_depth
from support.ros import LATCHED, header_at, image_at


def camera_info(lens, **changes):
    width, height = lens.size
    fields = {"k": lens.k, "d": [float(number) for number in lens.d], "distortion_model": lens.model}
    return CameraInfo(**{"width": width, "height": height, **fields, **changes})


def depth_image(metres, seconds, depth_format="16UC1", frame_id="camera"):
    """Return an Image for a raw encoding, and a CompressedImage for any other format."""
    header = header_at(seconds, frame_id)
    if depth_format not in RAW_ENCODINGS:
        data = compressed_depth(metres, depth_format)
        return CompressedImage(header=header, format=depth_format, data=array("B", data))
    values = raw_depth(metres, depth_format)
    height, width = metres.shape
    shape = {"height": height, "width": width, "step": width * values.itemsize}
    return Image(header=header, encoding=depth_format, data=array("B", values.tobytes()), **shape)


def transform(parent, child, translation=(0, 0, 0), rotation=(0, 0, 0, 1), seconds=0):
    message = TransformStamped(header=header_at(seconds, parent), child_frame_id=child)
    vector = message.transform.translation
    vector.x, vector.y, vector.z = map(float, translation)
    quaternion = message.transform.rotation
    quaternion.x, quaternion.y, quaternion.z, quaternion.w = map(float, rotation)
    return message


def position_of(pose):
    return [pose.position.x, pose.position.y, pose.position.z]


def position_error(message, expected):
    """Return how far the one box of a Detection3DArray is from where it should be, in metres."""
    (detection,) = message.detections
    metres = np.linalg.norm(np.subtract(position_of(detection.bbox.center), expected))
    print(f"measured: off by {metres * 1000:.1f} mm")
    return metres


class DepthCamera:
    """Publishes scenes, each a pair of bgr8 pixels and metres, and collects a node's results."""

    def __init__(self, peer, depth="depth/image", image="image", node="detector"):
        self.peer = peer
        #: The stamp of the last frame, in seconds.
        self.now = 1000
        self.colour = peer.create_publisher(Image, image, 10)
        self.depth = peer.create_publisher(Image, depth, 10)
        self.results_2d = peer.listen(Detection2DArray, f"{node}/detections")
        self.results_3d = peer.listen(Detection3DArray, f"{node}/detections_3d")

    def latch(self, topic, message):
        """Publish a message that is kept for latecomers, and return its publisher."""
        publisher = self.peer.create_publisher(type(message), topic, LATCHED)
        publisher.publish(message)
        return publisher

    def publish_static(self, *transforms):
        return self.latch("/tf_static", TFMessage(transforms=transforms))

    def send(self, pixels, metres, seconds=None, lag=0.0, **depth_options):
        """Publish a frame and its depth, if any, and return its header. By default it is a second after the last."""
        self.now = self.now + 1 if seconds is None else seconds
        if metres is not None:
            self.depth.publish(depth_image(metres, self.now + lag, **depth_options))
        self.colour.publish(image_at(pixels, self.now))
        return header_at(self.now)

    def wait_for_result(self, results, header):
        return self.peer.until(lambda: [each for each in results if each.header.stamp == header.stamp])[-1]

    def locate(self, *scene, **options):
        """Send one frame once, and return its 3D result."""
        self.results_3d.clear()
        return self.wait_for_result(self.results_3d, self.send(*scene, **options))

    def send_until(self, condition, *scene, **options):
        """Send frames until the condition holds, as while discovery goes on."""

        def check_or_send():
            if condition():
                return True
            self.send(*scene, **options)
            self.peer.spin(0.3)
            return False

        self.peer.until(check_or_send)

    def connect(self, *scene, **options):
        """Send frames until both kinds of result come, and return the 3D result of one more."""
        self.results_2d.clear()
        self.results_3d.clear()
        self.send_until(lambda: self.results_2d and self.results_3d, *scene, **options)
        return self.locate(*scene, **options)
