"""Playback: reading a recording's frames, each once and in order, and decoding them on demand."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import (
    COMPRESSED_IMAGE,
    DETECTION_TYPES,
    IMAGE_TYPES,
    deserialize,
    stamp_and_frame_id,
)
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.bags.video import Picture, decode_video
from jsk_dl_perception.datasets.bags.video_messages import VIDEO_TYPES, VideoPacket
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import (
    Allocator,
    Frame,
    decode_message,
    refuse_depth,
    to_colour,
    to_frame,
    unpack_image,
    upright_format,
)
from jsk_dl_perception.images.files import Source, SourceFrame, read_frames
from jsk_dl_perception.settings import PixelRange

#: The stamp of a message that cannot be read. No header can hold it.
NO_STAMP = np.iinfo(np.int64).min
# Videos and images have no stamps of their own. Theirs do not start at 0, which to ROS means "unset".
_FIRST_STAMP = 10**9
_IMAGE_PERIOD_NS = 10**8
_PNG_BIT_DEPTH_OFFSET = 24


@dataclass(frozen=True)
class RecordedFrame:
    """A frame of a recording that has not been decoded yet."""

    #: The header's stamp, in nanoseconds.
    stamp: int
    #: When it was recorded, in nanoseconds.
    time: int
    #: Its frame_id, or an image's path below the recording's folder.
    tag: str
    #: A message, an image file (`Source`), a frame of a video file (`SourceFrame`) or of a video topic (`Picture`), or
    #: the InputError from reading a message.
    content: Any

    @property
    def has_pixels(self) -> bool:
        """False for a message of detections that stands for its frame, in a bag without images."""
        return self._message_type not in DETECTION_TYPES

    def decode(self, pixel_range: PixelRange = "auto", allocate: Allocator | None = None) -> Frame:
        """Return the pixels, as the live node or `jsk-dl detect` would read them. Raises InputError for a bad frame.

        A raw image that has to be converted is written into the array that `allocate` returns.
        """
        content = self.content
        if isinstance(content, InputError):
            raise content
        if isinstance(content, Source):
            return Frame(next(read_frames(content, pixel_range)).pixels, "bgr8")
        if isinstance(content, SourceFrame):
            return Frame(content.pixels, "bgr8")
        if isinstance(content, Picture):
            return content.to_frame()
        if self._message_type == COMPRESSED_IMAGE:
            return decode_message(content.data.data, content.format, pixel_range)
        is_big_endian = bool(content.is_bigendian)
        pixels = unpack_image(
            content.data, content.encoding, content.width, content.height, content.step, is_big_endian
        )
        return to_frame(pixels, content.encoding, pixel_range, allocate)

    def picklable(self) -> "RecordedFrame":
        """Return an image file's or a compressed image's frame in a form that can be sent to another process."""
        if self._message_type != COMPRESSED_IMAGE:
            return self
        # rosbags makes the classes of its messages as it runs.
        message = SimpleNamespace(__msgtype__=COMPRESSED_IMAGE, format=self.content.format, data=self.content.data)
        return RecordedFrame(self.stamp, self.time, self.tag, message)

    def as_file(self, decoded: Frame, keep_16_bits: bool = False) -> tuple[str, bytes]:
        """Return `jpeg` or `png`, and the bytes of a file that every reader decodes to this frame.

        The recorded bytes are kept if they will do. Otherwise `decoded` is encoded as PNG. So it is for 16 bits, which
        other readers scale in their own way, unless they are to be kept.
        """
        recorded = b""
        if isinstance(self.content, Source):
            recorded = self.content.path.read_bytes()
        elif self._message_type == COMPRESSED_IMAGE and "bayer" not in self.content.format:
            recorded = bytes(self.content.data)
        image_format = upright_format(recorded)
        if image_format and (keep_16_bits or image_format != "png" or recorded[_PNG_BIT_DEPTH_OFFSET] != 16):
            return image_format, recorded
        _, encoded = cv2.imencode(".png", to_colour(decoded, "bgr"))
        return "png", encoded.tobytes()

    @property
    def _message_type(self) -> str:
        return getattr(self.content, "__msgtype__", "")


@dataclass
class Playback:
    """An open recording. Of a bag, one topic is played."""

    recording: Recording
    bag: Bag | None = None
    topic: Topic | None = None
    #: What is missing from the recording. It is complete once all frames have been read.
    losses: list[str] = field(default_factory=list)

    @property
    def length(self) -> int | None:
        """The number of frames, or None for a video, where it is not known beforehand."""
        if self.bag and self.topic:
            return self.bag.message_counts[self.topic]
        return len(self.recording.images) or None

    @property
    def has_compressed_images(self) -> bool:
        """Whether each frame is an image file or holds one, so that it is small until it is decoded."""
        return self.topic.type == COMPRESSED_IMAGE if self.topic else self.recording.kind == "images"

    def frames(self) -> Iterator[RecordedFrame]:
        """Yield every frame, also those that cannot be decoded."""
        if self.bag and self.topic:
            read = _video_topic_frames if self.topic.type in VIDEO_TYPES else _bag_frames
            return read(self.bag, self.topic)
        if self.recording.kind == "video":
            return self._video_frames()
        return self._image_frames()

    def _video_frames(self) -> Iterator[RecordedFrame]:
        path = self.recording.path
        frame = None
        try:
            for frame in read_frames(Source(path, path)):
                stamp = _FIRST_STAMP + round(frame.index * 1e9 / frame.rate)
                yield RecordedFrame(stamp, time=stamp, tag="camera", content=frame)
        except InputError as error:
            if frame is None:
                raise
            self.losses.append(str(error))

    def _image_frames(self) -> Iterator[RecordedFrame]:
        for index, image in enumerate(self.recording.images):
            stamp = _FIRST_STAMP + index * _IMAGE_PERIOD_NS
            yield RecordedFrame(stamp, time=stamp, tag=image.name.as_posix(), content=image)


@contextmanager
def open_playback(
    recording: Recording, topic: str | None = None, detections_topic: str | None = None, depth_topic: str | None = None
) -> Iterator[Playback]:
    """Open a recording. Raises InputError if a bag cannot be read, or it is not clear which topic to play.

    In a bag without images, the messages of `detections_topic` stand for the frames. `depth_topic` is never chosen.
    """
    if recording.kind != "bag":
        yield Playback(recording)
        return
    with Bag(recording.path) as bag:
        yield Playback(recording, bag, _choose_topic(bag, topic, detections_topic, depth_topic), bag.losses)


def _choose_topic(bag: Bag, name: str | None, detections_topic: str | None, depth_topic: str | None) -> Topic:
    candidates = bag.topics([*IMAGE_TYPES, *VIDEO_TYPES])
    if detections_topic and not candidates and not name:
        return bag.choose_topic(bag.topics(DETECTION_TYPES), detections_topic, kind="Detection2DArray", option="")
    if not name and len(candidates) > 1:
        candidates = [topic for topic in candidates if not _is_depth(bag, topic, depth_topic)] or candidates
        # Beside images, a video is mostly a lossy copy of them.
        candidates = [topic for topic in candidates if topic.type in IMAGE_TYPES] or candidates
    return bag.choose_topic(candidates, name, kind="image", option="--topic NAME")


def _is_depth(bag: Bag, topic: Topic, depth_topic: str | None) -> bool:
    # Its encoding does not tell mono16 depth from a grey image.
    if depth_topic and topic.name.strip("/") == depth_topic.strip("/"):
        return True
    image = bag.first_image(topic)
    if isinstance(image, VideoPacket):
        encoding = image.pixel_encoding
    else:
        encoding = getattr(image, "encoding", None) or getattr(image, "format", "")
    try:
        refuse_depth("compressedDepth" if "compressedDepth" in encoding else encoding.partition(";")[0])
    except InputError:
        return True
    return False


def _bag_frames(bag: Bag, topic: Topic) -> Iterator[RecordedFrame]:
    for time, data in bag.records(topic):
        try:
            message = deserialize(topic, data)
        except InputError as error:
            yield RecordedFrame(NO_STAMP, time, tag="", content=error)
        else:
            stamp, frame_id = stamp_and_frame_id(message)
            yield RecordedFrame(stamp, time, tag=frame_id, content=message)


def _video_topic_frames(bag: Bag, topic: Topic) -> Iterator[RecordedFrame]:
    for time, (packet, content) in decode_video(topic, bag.records(topic)):
        if packet:
            yield RecordedFrame(packet.stamp, time, tag=packet.frame_id, content=content)
        else:
            yield RecordedFrame(NO_STAMP, time, tag="", content=content)
