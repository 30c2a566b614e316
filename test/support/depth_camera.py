"""A colour and depth camera with its TF, in front of a node named `detector`."""

from array import array

import numpy as np
from geometry_msgs.msg import TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray

from support.depth_codecs import RAW, compressed_depth, values
from support.ros import header_at, image_at

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def info_of(lens, **changes):
    width, height = lens.size
    fields = {"k": lens.k, "d": [float(number) for number in lens.d], "distortion_model": lens.model}
    return CameraInfo(**{"width": width, "height": height, **fields, **changes})


def depth_at(metres, seconds, form="16UC1", frame_id="camera"):
    header = header_at(seconds, frame_id)
    if form not in RAW:
        return CompressedImage(header=header, format=form, data=array("B", compressed_depth(metres, form)))
    data = values(metres, form)
    height, width = metres.shape
    shape = {"height": height, "width": width, "step": width * data.itemsize}
    return Image(header=header, encoding=form, data=array("B", data.tobytes()), **shape)


def link(parent, child, place=(0, 0, 0), turn=(0, 0, 0, 1), seconds=0):
    found = TransformStamped(header=header_at(seconds, parent), child_frame_id=child)
    move = found.transform.translation
    rotation = found.transform.rotation
    move.x, move.y, move.z = map(float, place)
    rotation.x, rotation.y, rotation.z, rotation.w = map(float, turn)
    return found


def place_of(pose):
    return [pose.position.x, pose.position.y, pose.position.z]


def miss(message, truth):
    """How far the one box is from where it should be, in metres."""
    (found,) = message.detections
    metres = np.linalg.norm(np.subtract(place_of(found.bbox.center), truth))
    print(f"measured: off by {metres * 1000:.1f} mm")
    return metres


class DepthCamera:
    def __init__(self, peer, depth="depth/image", kind=Image, image="image", node="detector"):
        self.peer = peer
        self.now = 1000
        self.colour = peer.create_publisher(Image, image, 10)
        self.depth = peer.create_publisher(kind, depth, 10)
        self.flat = peer.listen(Detection2DArray, f"{node}/detections")
        self.solid = peer.listen(Detection3DArray, f"{node}/detections_3d")

    def latch(self, topic, message):
        publisher = self.peer.create_publisher(type(message), topic, LATCHED)
        publisher.publish(message)
        return publisher

    def fix(self, *links):
        return self.latch("/tf_static", TFMessage(transforms=links))

    def send(self, pixels, metres, seconds=None, lag=0.0, **depth):
        """The frame's header. It is taken a second after the last, unless a time is given."""
        self.now = self.now + 1 if seconds is None else seconds
        if metres is not None:
            self.depth.publish(depth_at(metres, self.now + lag, **depth))
        self.colour.publish(image_at(pixels, self.now))
        return header_at(self.now)

    def answer(self, results, header):
        return self.peer.until(lambda: [each for each in results if each.header.stamp == header.stamp])[-1]

    def look(self, *scene, **options):
        """The 3D result of one frame, which is sent once."""
        self.solid.clear()
        return self.answer(self.solid, self.send(*scene, **options))

    def repeat(self, done, *scene, **options):
        """Send frames until something is so, as while discovery goes on."""
        self.peer.until(lambda: done() or (self.send(*scene, **options) and self.peer.spin(0.3)))

    def connect(self, *scene, **options):
        self.flat.clear()
        self.solid.clear()
        self.repeat(lambda: self.flat and self.solid, *scene, **options)
        return self.look(*scene, **options)
