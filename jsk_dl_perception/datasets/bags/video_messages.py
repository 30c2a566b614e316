"""The messages that hold compressed video: ffmpeg_image_transport's FFMPEGPacket and Foxglove's CompressedVideo."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.errors import InputError, one_line

FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
VIDEO_TYPES = (FFMPEG_PACKET, COMPRESSED_VIDEO)

# The package for ROS 1 has other fields under the same name.
_FIRST_FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FirstFFMPEGPacket"
# Humble's bags do not hold the definitions.
_FIELDS = {
    FFMPEG_PACKET: "std_msgs/Header header; int32 width; int32 height; string encoding; uint64 pts; uint8 flags; "
    "bool is_bigendian; uint8[] data",
    _FIRST_FFMPEG_PACKET: "std_msgs/Header header; uint8[] data; int32 width; int32 height; string encoding",
    COMPRESSED_VIDEO: "builtin_interfaces/Time timestamp; string frame_id; uint8[] data; string format",
}


@dataclass(frozen=True)
class VideoPacket:
    """One frame of a video, as a message of either type holds it."""

    #: In nanoseconds.
    stamp: int
    frame_id: str
    data: bytes
    #: The codec's or the encoder's name. Formats of pixels may follow, as in `h264;yuv420p;bgr8;bgr8`.
    encoding: str
    #: The width and the height that the message states, or zeros.
    size: tuple[int, int] = (0, 0)

    @property
    def pixel_encoding(self) -> str:
        """The ROS encoding of the pixels that the encoder was given, or nothing if the message does not say."""
        return "".join(self.encoding.split(";")[2:3])


def read_packet(topic: Topic, data: bytes) -> VideoPacket:
    """Return the packet in a record of a video topic. Raises InputError if the data is bad."""
    store = _typestore(topic.ros1)
    is_first_form = topic.type == FFMPEG_PACKET and "img_width" in topic.definition
    read = store.deserialize_ros1 if topic.ros1 else store.deserialize_cdr
    try:
        message = read(memoryview(data), _FIRST_FFMPEG_PACKET if is_first_form else topic.type)
    # rosbags' generated code raises whatever it meets.
    except Exception as error:
        raise InputError(f"a message on {topic.name} is no {topic.type} ({one_line(error)})") from None
    if topic.type == COMPRESSED_VIDEO:
        return VideoPacket(_nanoseconds(message.timestamp), message.frame_id, message.data.tobytes(), message.format)
    header = message.header
    size = (message.width, message.height)
    return VideoPacket(_nanoseconds(header.stamp), header.frame_id, message.data.tobytes(), message.encoding, size)


@cache
def _typestore(ros1: bool) -> Any:
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    for name, fields in _FIELDS.items():
        store.register(get_types_from_msg(fields.replace("; ", "\n"), name))
    return store


def _nanoseconds(time: Any) -> int:
    return int(time.sec * 10**9 + time.nanosec)
