"""Bags of compressed video, encoded with PyAV and serialized by hand, after the messages' own definitions."""

import struct
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import av
import mcap.writer
from rosbags import rosbag1

from support import bags

FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
ENCODERS = {"h264": "libx264", "h265": "libx265"}
KEY_INTERVAL = 8


@dataclass(frozen=True)
class Packet:
    #: That of its frame, in the order of display.
    number: int
    data: bytes
    encoding: str
    size: tuple[int, int]


def encode(frames, codec="h264", options="bframes=0", first=0):
    """Return the packets of bgr8 pixels or of `av.VideoFrame`s, in the order of decoding."""
    frames = [each if isinstance(each, av.VideoFrame) else av.VideoFrame.from_ndarray(each, "bgr24") for each in frames]
    encoder = av.CodecContext.create(ENCODERS[codec], "w")
    encoder.width = frames[0].width
    encoder.height = frames[0].height
    encoder.pix_fmt = "yuv420p"
    encoder.thread_count = 1
    encoder.time_base = Fraction(1, 10)
    quiet = "log-level=none:pools=none:" if codec == "h265" else ""
    fixed = f"{quiet}keyint={KEY_INTERVAL}:min-keyint={KEY_INTERVAL}:scenecut=0:b-adapt=0:open-gop=0:qp=12"
    encoder.options = {"preset": "veryfast", f"x{codec[1:]}-params": f"{fixed}:{options}"}
    packets = []
    for number, frame in enumerate(frames, first):
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return [Packet(packet.pts, bytes(packet), codec, (encoder.width, encoder.height)) for packet in packets]


@cache
def moving_square(codec="h264", options="bframes=0", count=3 * KEY_INTERVAL):
    """Return the packets of the frames that `bags.picture` gives."""
    return encode([bags.picture(number) for number in range(count)], codec, options)


def changed(packets, number, **fields):
    """Return the packets with other fields in that of one frame."""
    return [replace(packet, **fields) if packet.number == number else packet for packet in packets]


def frame_id(number):
    return f"camera{number}"


def serialize(packet, message_type, ros1=False):
    """Return a packet's message as CDR, or as in ROS 1, where FFMPEGPacket has other fields."""
    body = bytearray()

    def add(form, *values):
        if not ros1:
            body.extend(bytes(-len(body) % struct.calcsize(form[0])))
        body.extend(struct.pack(f"<{form}", *values))

    def add_bytes(data):
        add("I", len(data))
        body.extend(data)

    def add_string(text):
        add_bytes(text.encode() + (b"" if ros1 else b"\0"))

    if ros1 and message_type == FFMPEG_PACKET:
        add("I", packet.number)
    add("II", *divmod(bags.stamp(packet.number), 10**9))
    add_string(frame_id(packet.number))
    if message_type == COMPRESSED_VIDEO or ros1:
        add_bytes(packet.data)
    if message_type == FFMPEG_PACKET:
        add("ii", *packet.size)
    add_string(packet.encoding)
    if message_type == FFMPEG_PACKET and not ros1:
        add("QB?", packet.number, packet.number % KEY_INTERVAL == 0, False)
        add_bytes(packet.data)
    return bytes(body) if ros1 else b"\0\1\0\0" + body


def records(packets, message_type=FFMPEG_PACKET, topic=bags.CAMERA):
    """Return records for `bags.humble`. A packet that is bytes stands for its whole message."""
    messages = [each if isinstance(each, bytes) else serialize(each, message_type) for each in packets]
    return [
        (topic, bags.stamp(index) + bags.LAG, bags.Serialized(message_type, data))
        for index, data in enumerate(messages)
    ]


def mcap_file(path, packets, message_type):
    """Write one MCAP file."""
    path = path.with_suffix(".mcap")
    with path.open("wb") as file:
        writer = mcap.writer.Writer(file)
        writer.start("ros2")
        channel = writer.register_channel(bags.CAMERA, "cdr", writer.register_schema(message_type, "ros2idl", b""))
        for _, time, message in records(packets, message_type):
            writer.add_message(channel, time, message.data, time)
        writer.finish()
    return path


def ros1(path, packets, message_type):
    """Write a ROS 1 bag."""
    path = path.with_suffix(".bag")
    definition = "int32 img_width" if message_type == FFMPEG_PACKET else "time timestamp"
    with rosbag1.Writer(path) as writer:
        connection = writer.add_connection(bags.CAMERA, message_type, msgdef=definition, md5sum="0" * 32)
        for index, packet in enumerate(packets):
            writer.write(connection, bags.stamp(index), serialize(packet, message_type, ros1=True))
    return path


def humble(path, packets, message_type=FFMPEG_PACKET):
    """Write a .db3 file without message definitions."""
    return bags.humble(path, records(packets, message_type))
