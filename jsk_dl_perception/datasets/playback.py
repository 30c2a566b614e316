"""A recording's frames, each once and in order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import COMPRESSED_IMAGE, DETECTION_TYPES, IMAGE, deserialize, frame_of
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.images.compressed import decode_message, upright_format
from jsk_dl_perception.images.encodings import Frame, refuse_depth, to_colour, to_frame, unpack
from jsk_dl_perception.images.files import Source, SourceFrame, read_frames

# Videos and images have no stamps of their own. Theirs do not start at 0, which to ROS means "unset".
_FIRST_STAMP = 10**9
_BETWEEN_IMAGES = 10**8
#: The stamp of a message that cannot be read. No header can hold it.
NO_STAMP = np.iinfo(np.int64).min


@dataclass(frozen=True)
class RecordedFrame:
    """A frame that has not been decoded. `tag` is its frame_id, or an image's path below its folder.

    `time` is when it was recorded. `content` is a message, an image file, a video's picture, or why it is none.
    """

    stamp: int
    time: int
    tag: str
    content: Any

    def frame(self) -> Frame:
        """The pixels, as the live node or `jsk-dl detect` would read them. Raises InputError for a bad frame."""
        held = self.content
        if isinstance(held, InputError):
            raise held
        if isinstance(held, Source | SourceFrame):
            return Frame((held if isinstance(held, SourceFrame) else next(read_frames(held))).pixels, "bgr8")
        if held.__msgtype__ == COMPRESSED_IMAGE:
            return decode_message(held.data.data, held.format)
        pixels = unpack(held.data, held.encoding, held.width, held.height, held.step, bool(held.is_bigendian))
        return to_frame(pixels, held.encoding)

    @property
    def has_pixels(self) -> bool:
        """False for a message that only stands in for its frame."""
        return getattr(self.content, "__msgtype__", "") not in DETECTION_TYPES

    def as_file(self, frame: Frame) -> tuple[str, bytes]:
        """`jpeg` or `png`, and a file that every reader decodes to this frame. A stored one is kept if it will do."""
        held = self.content
        stored = b""
        if isinstance(held, Source):
            stored = held.path.read_bytes()
        elif getattr(held, "__msgtype__", "") == COMPRESSED_IMAGE and "bayer" not in held.format:
            stored = bytes(held.data)
        if form := upright_format(stored):
            return form, stored
        return "png", cv2.imencode(".png", to_colour(frame, "bgr"))[1].tobytes()


@dataclass
class Playback:
    """An open recording. `losses` says what is missing from it, and is complete once all shots have been taken."""

    recording: Recording
    bag: Bag | None = None
    topic: Topic | None = None
    losses: list[str] = field(default_factory=list)

    @property
    def length(self) -> int | None:
        """The number of frames, where that is known beforehand."""
        return self.bag.counts[self.topic] if self.bag and self.topic else len(self.recording.images) or None

    def shots(self) -> Iterator[RecordedFrame]:
        """Every frame, also those that turn out to be bad."""
        if self.bag and self.topic:
            yield from _on_topic(self.bag, self.topic)
        elif self.recording.kind == "video":
            yield from self._of_video()
        for index, image in enumerate(self.recording.images):
            stamp = _FIRST_STAMP + index * _BETWEEN_IMAGES
            yield RecordedFrame(stamp, stamp, image.name.as_posix(), image)

    def _of_video(self) -> Iterator[RecordedFrame]:
        path = self.recording.path
        picture = None
        try:
            for picture in read_frames(Source(path, path)):
                stamp = _FIRST_STAMP + round(picture.index * 1e9 / picture.rate)
                yield RecordedFrame(stamp, stamp, "camera", picture)
        except InputError as error:
            if picture is None:
                raise
            self.losses.append(str(error))


@contextmanager
def open_playback(recording: Recording, topic: str | None = None, stand_in: str | None = None) -> Iterator[Playback]:
    """Open a recording. In a bag without images, the messages of the detections' topic `stand_in` are the frames."""
    if recording.kind != "bag":
        yield Playback(recording)
        return
    with Bag(recording.path) as bag:
        images = bag.topics((IMAGE, COMPRESSED_IMAGE))
        if stand_in and not images and not topic:
            chosen = choose(bag, bag.topics(DETECTION_TYPES), stand_in, "Detection2DArray", "")
        else:
            usable = images if topic or len(images) < 2 else [each for each in images if not _is_depth(bag, each)]
            chosen = choose(bag, usable or images, topic, "image", "--topic NAME")
        yield Playback(recording, bag, chosen, bag.losses)


def choose(bag: Bag, topics: Sequence[Topic], name: str | None, what: str, how: str) -> Topic:
    """The topic of that name, or without a name the only one."""
    named = [topic for topic in topics if not name or topic.name.strip("/") == name.strip("/")]
    if len(named) == 1:
        return named[0]
    others = [topic for topic, count in bag.counts.items() if count][:20]
    listing = "".join(f"\n  {topic.name}  ({_summary(bag, topic)})" for topic in topics or others)
    if len(named) > 1:
        raise InputError(f"{bag.path} has several {what} topics; choose one with {how}:{listing}")
    wanted = f" {name}{did_you_mean(name, [topic.name for topic in topics])}" if name else ""
    damage = "".join(f"; {loss}" for loss in bag.losses)
    raise InputError(f"{bag.path} has no {what} topic{wanted}{damage}. It has:{listing or ' no messages'}")


def _on_topic(bag: Bag, topic: Topic) -> Iterator[RecordedFrame]:
    for time, data in bag.records(topic):
        try:
            message = deserialize(topic, data)
        except InputError as error:
            yield RecordedFrame(NO_STAMP, time, "", error)
        else:
            stamp, frame_id = frame_of(message)
            yield RecordedFrame(stamp, time, frame_id, message)


def _first(bag: Bag, topic: Topic) -> Any:
    shot = next(_on_topic(bag, topic), None) if topic.type in (IMAGE, COMPRESSED_IMAGE) else None
    return shot and shot.content


def _is_depth(bag: Bag, topic: Topic) -> bool:
    first = _first(bag, topic)
    form = getattr(first, "encoding", None) or getattr(first, "format", "")
    with suppress(InputError):
        refuse_depth("compressedDepth" if "compressedDepth" in form else form.partition(";")[0])
        return False
    return True


def _summary(bag: Bag, topic: Topic) -> str:
    first = _first(bag, topic)
    count = bag.counts[topic]
    form = f"{first.encoding} {first.width}x{first.height}" if hasattr(first, "step") else getattr(first, "format", "")
    return f"{form or topic.type}, {count} message{'s' * (count != 1)}"
