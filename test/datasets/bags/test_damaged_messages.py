"""The readers of a bag's messages on seeded damage: any bytes give a result or an InputError."""

from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception.datasets.bags.messages import deserialize, serialize, stamp_and_frame_id, typestore
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.bags.video import decode_video
from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.errors import InputError
from support import bags, video_bags
from support.damage import assert_withstands, damaged_bytes, damaged_message

pytestmark = [pytest.mark.extended, pytest.mark.timeout(3600), pytest.mark.filterwarnings("ignore")]
PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
MESSAGES = {
    "image": bags.image(PIXELS[:4, :6], 1),
    "compressed": bags.compressed(PIXELS[:4, :6], 1),
    "detections": bags.boxes(1, ("red", [0, 0, 4, 4])),
}


@pytest.mark.parametrize("ros1", [False, True])
@pytest.mark.parametrize("name", MESSAGES)
def test_a_message(name, ros1):
    topic = Topic("/topic", MESSAGES[name].__msgtype__, ros1)
    good = serialize(MESSAGES[name])
    if ros1:
        good = bytes(typestore().cdr_to_ros1(good, topic.type))
    deserialize(topic, good)

    def read(seed):
        message = deserialize(topic, damaged_message(good, seed))
        stamp, frame_id = stamp_and_frame_id(message)
        # A run's table must hold it.
        frame = RecordedFrame(np.int64(stamp), 0, frame_id, message)
        if frame.has_pixels:
            assert min(frame.decode().size) > 0

    assert_withstands(read, 200)


@pytest.mark.parametrize(
    ("codec", "message_type", "ros1"),
    [
        ("h264", video_bags.FFMPEG_PACKET, False),
        ("h265", video_bags.COMPRESSED_VIDEO, False),
        ("h264", video_bags.COMPRESSED_VIDEO, True),
    ],
)
def test_a_video(codec, message_type, ros1):
    topic = Topic("/topic", message_type, ros1)
    packets = video_bags.encode([np.roll(PIXELS, shift, axis=1) for shift in range(10)], codec, "bframes=2:qp=40")
    good = [video_bags.serialize(packet, message_type, ros1) for packet in packets]
    assert len(list(decode_video(topic, enumerate(good)))) == len(good)

    def read(seed):
        messages = list(good)
        # Half the time it is the first, which has the parameter sets.
        index = seed // 2 % 20 if seed // 2 % 20 < 10 else 0
        if seed % 2:
            messages[index] = damaged_message(good[index], seed)
        else:
            packet = replace(packets[index], data=damaged_bytes(packets[index].data, seed))
            messages[index] = video_bags.serialize(packet, message_type, ros1)
        frames = [frame for _, frame in decode_video(topic, enumerate(messages))]
        # A key frame may be cut down to its parameter sets.
        assert len(good) - 1 <= len(frames) <= len(good)
        errors = [content for _, content in frames if isinstance(content, InputError)]
        assert all(min(content.to_frame().size) > 0 for _, content in frames if content not in errors)
        if errors:
            raise errors[0]

    # A parameter set may come to state any size up to the limit, and the decoder keeps several pictures.
    assert_withstands(read, 50, mebibytes=1024)
