"""Decode a bag's topic of H.264 or H.265 video with PyAV, into one frame or one error for each message.

A frame is built from earlier ones. So after a start between key frames, a lost packet or a damaged one, every frame up
to the next key frame is an error, although the decoder may give grey or smeared pixels for it.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception.datasets.bags.bitstream import H264LossDetector, has_only_parameter_sets
from jsk_dl_perception.datasets.bags.storage import Record, Topic
from jsk_dl_perception.datasets.bags.video_messages import VideoPacket, read_packet
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.images.encodings import MAX_PIXELS, Frame, check_size, refuse_depth, to_frame

# FFmpeg's decoders, and what the names of their codecs and encoders hold: `libx264`, `h265`, `hevc_nvenc`.
_CODECS = {"h264": re.compile("264|avc"), "hevc": re.compile("265|hevc")}
# Without `explode`, the decoders pass over the damage that they notice.
_DECODER_OPTIONS = {"err_detect": "crccheck+explode", "max_pixels": str(MAX_PIXELS)}
# A picture that has not come so many packets later never will. B-frames hold one back for up to 16, and a few more.
_MAX_DELAY = 32
# ffmpeg_image_transport puts these into the luma plane as they are, and leaves the chroma 0, which is green.
_ONE_CHANNEL = re.compile(r"mono8|8UC1|bayer_\w{4}8")
_BEFORE_FIRST_KEY_FRAME = "the video starts between key frames, and this frame comes before the first"
_AFTER_LOSS = "a video packet before it is lost or damaged, and no key frame has come since"
_WITHOUT_REFERENCE = "it refers to a frame that is lost, or from before the video's start"


@dataclass(frozen=True)
class Picture:
    """A decoded frame, still in the decoder's format of pixels."""

    #: An `av.VideoFrame`.
    decoded: Any
    #: As in `VideoPacket`.
    pixel_encoding: str

    def to_frame(self) -> Frame:
        """Return the pixels. Raises InputError for a depth image or one that is too large."""
        decoded = self.decoded
        refuse_depth(self.pixel_encoding)
        check_size(decoded.width, decoded.height)
        if _ONE_CHANNEL.fullmatch(self.pixel_encoding) and decoded.format.name in ("yuv420p", "yuvj420p"):
            luma = decoded.planes[0]
            rows = np.frombuffer(luma, np.uint8).reshape(-1, luma.line_size)
            return to_frame(rows[: decoded.height, : decoded.width].copy(), self.pixel_encoding)
        return Frame(np.ascontiguousarray(decoded.to_ndarray(format="bgr24")), "bgr8")


class VideoFrame(NamedTuple):
    """What came of one message."""

    #: None if the message cannot be read.
    packet: VideoPacket | None
    content: Picture | InputError


def decode_video(topic: Topic, records: Iterable[Record]) -> Iterator[tuple[int, VideoFrame]]:
    """Yield a time of recording and a frame for each message. The pictures come in the order of display.

    B-frames are recorded after frames that are shown later. Each keeps its own stamp, but the times stay in order.
    """
    require_extra("eval", "av")
    times = deque[int]()
    decoder: _Decoder | None = None

    def with_times(frames: list[VideoFrame]) -> list[tuple[int, VideoFrame]]:
        return [(times.popleft(), frame) for frame in frames]

    def finish() -> list[tuple[int, VideoFrame]]:
        return with_times(decoder.finish()) if decoder else []

    for time, data in records:
        packet = None
        try:
            packet = read_packet(topic, data)
            codec = _codec_of(packet)
        except InputError as error:
            yield from finish()
            yield time, VideoFrame(packet, error)
            continue
        if decoder is None or decoder.codec != codec:
            yield from finish()
            decoder = _Decoder(codec)
        if has_only_parameter_sets(packet.data, codec):
            decoder.add_parameter_sets(packet.data)
        else:
            times.append(time)
            yield from with_times(decoder.decode(packet))
    yield from finish()


def _codec_of(packet: VideoPacket) -> str:
    """Return the name of a packet's decoder. Raises InputError if there is none, or the frame is too large."""
    if min(packet.size) > 0:
        check_size(*packet.size)
    name = packet.encoding.partition(";")[0].lower()
    for codec, pattern in _CODECS.items():
        if pattern.search(name):
            return codec
    raise InputError(
        f"its video is {name[:40]!r}, and only H.264 and H.265 are read; "
        "play the bag through image_transport's `republish`, and record the images"
    )


@dataclass
class _SentPacket:
    """A packet that has gone to the decoder, and what is known of it so far."""

    packet: VideoPacket
    follows_loss: bool
    #: Its picture, and that picture's place in the order of display.
    decoded: Any = None
    place: int = 0
    #: What the decoder found wrong with it.
    damage: str = ""
    #: Whether the decoder is done with it, with a picture or without.
    is_answered: bool = False
    #: Set once every packet before it is answered too, since only then is it known whether its picture is sound.
    content: Picture | InputError | None = None


class _Decoder:
    """Decodes the packets of one codec, and returns each one's frame once it is known to be sound or not."""

    def __init__(self, codec: str) -> None:
        # Imported here, since it loads all of FFmpeg, and few bags need it.
        import av

        self.codec = codec
        self._av = av
        self._context: Any = av.CodecContext.create(codec, "r")
        self._context.options = dict(_DECODER_OPTIONS)
        # With threads, an error is reported late or not at all.
        self._context.thread_count = 1
        self._loss_detector = H264LossDetector() if codec == "h264" else None
        self._numbers = count()
        self._places = count()
        #: The packets that have no `content` yet, by their number in the order of decoding.
        self._waiting: dict[int, _SentPacket] = {}
        #: The answered packets that have not been returned yet, in the order of display.
        self._answered = deque[_SentPacket]()
        #: Why pictures are not sound until the next key frame, or nothing if they are.
        self._fault = _BEFORE_FIRST_KEY_FRAME
        #: The key frame that has just ended a fault, until a frame comes that is shown after it.
        self._recovery: _SentPacket | None = None

    def decode(self, packet: VideoPacket) -> list[VideoFrame]:
        """Decode the next packet, and return the frames that are settled by now."""
        number = next(self._numbers)
        sent = _SentPacket(packet, self._follows_loss(packet.data))
        self._waiting[number] = sent
        # An empty packet would tell the decoder that the video has ended.
        error = self._send(packet.data, number) if packet.data else "it is empty"
        if error:
            sent.damage = error
            self._give_up([sent])
        self._give_up_before(number - _MAX_DELAY)
        return self._take_settled()

    def add_parameter_sets(self, data: bytes) -> None:
        """Give the decoder a packet that holds no frame."""
        self._follows_loss(data)
        self._send(data, None)

    def finish(self) -> list[VideoFrame]:
        """Return all frames that are left. A packet that comes after this is taken to follow a loss."""
        self._send(None, None)
        self._context.flush_buffers()
        self._give_up(self._waiting.values())
        frames = self._take_settled()
        self._fault = self._fault or _AFTER_LOSS
        return frames

    def _follows_loss(self, data: bytes) -> bool:
        # The decoder of H.265 itself holds back the pictures that refer to a lost one.
        return bool(self._loss_detector and self._loss_detector.follows_loss(data))

    def _send(self, data: bytes | None, number: int | None) -> str:
        """Send a packet, or None for the end, and note the pictures that come. Return the decoder's error, if any."""
        av_packet = None
        if data:
            av_packet = self._av.Packet(data)
            # The decoder hands it on to the packet's picture.
            av_packet.pts = number
        try:
            pictures = self._context.decode(av_packet)
        except self._av.FFmpegError as error:
            return str(error.strerror)
        for decoded in pictures:
            sent = self._waiting.get(decoded.pts)
            if sent is None or sent.is_answered:
                continue
            if decoded.key_frame:
                self._give_up_before(decoded.pts)
            sent.decoded = decoded
            sent.place = next(self._places)
            sent.damage = "parts of it are missing" if decoded.is_corrupt else ""
            sent.is_answered = True
            self._answered.append(sent)
        return ""

    def _give_up_before(self, first_number: int) -> None:
        self._give_up(sent for number, sent in self._waiting.items() if number < first_number)

    def _give_up(self, packets: Iterable[_SentPacket]) -> None:
        """Stop waiting for these packets' pictures."""
        for sent in packets:
            if not sent.is_answered:
                sent.is_answered = True
                self._answered.append(sent)

    def _take_settled(self) -> list[VideoFrame]:
        for number, sent in list(self._waiting.items()):
            if not sent.is_answered:
                break
            sent.content = self._judge(sent)
            del self._waiting[number]
        frames = []
        while self._answered and (content := self._answered[0].content):
            frames.append(VideoFrame(self._answered.popleft().packet, content))
        return frames

    def _judge(self, sent: _SentPacket) -> Picture | InputError:
        """Return a packet's picture, or why it has no sound one. Packets must be judged in the order of decoding."""
        # B-frames that follow a key frame, but are shown before it, refer to earlier frames. No later frame needs them.
        if self._recovery and _is_shown_before(sent, self._recovery):
            return InputError(_WITHOUT_REFERENCE)
        self._recovery = None
        if sent.follows_loss:
            self._fault = self._fault or _AFTER_LOSS
        if sent.damage:
            # Between key frames the decoder also fails on good packets, for want of those before them.
            reason = self._fault or f"its video packet is damaged, or one before it is lost ({sent.damage})"
            self._fault = self._fault or _AFTER_LOSS
            return InputError(reason)
        if self._fault and sent.decoded and sent.decoded.key_frame:
            self._fault = ""
            self._recovery = sent
        if self._fault or not sent.decoded:
            return InputError(self._fault or _WITHOUT_REFERENCE)
        return Picture(sent.decoded, sent.packet.pixel_encoding)


def _is_shown_before(sent: _SentPacket, key_frame: _SentPacket) -> bool:
    return sent.place < key_frame.place if sent.decoded else sent.packet.stamp < key_frame.packet.stamp
