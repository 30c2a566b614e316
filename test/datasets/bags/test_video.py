"""Bags of H.264 and H.265 video. Each frame shows a square at a place of its own, so its pixels tell its number."""

import base64
import json
import re
import shutil
import sys
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest

from jsk_dl_perception import DetectorError
from jsk_dl_perception.datasets.bags.bitstream import H264LossDetector
from jsk_dl_perception.datasets.playback import NO_STAMP, open_playback
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import to_colour
from support import bags, video_bags
from support.bags import CAMERA, GROUND_TRUTH, ground_truth, picture
from support.cameras import in_encoding
from support.scoring import command, refusal, result_of, without_timing
from support.video_bags import COMPRESSED_VIDEO, FFMPEG_PACKET, KEY_INTERVAL, changed, encode, moving_square

ALL = list(range(3 * KEY_INTERVAL))
CODECS = pytest.mark.parametrize("codec", ["h264", "h265"])
B_FRAMES = "bframes=3"
OPEN_GOP = "bframes=3:open-gop=1"


def read(path, expected=picture):
    """Return the numbers of the frames that can be read, each checked against its pixels, and the others' errors."""
    numbers = []
    errors = {}
    times = []
    with open_playback(find_recording(str(path))) as playback:
        for frame in playback.frames():
            number = None if frame.stamp == NO_STAMP else (frame.stamp - bags.START) // bags.PERIOD
            times.append(frame.time)
            try:
                pixels = to_colour(frame.decode(), "bgr")
            except InputError as error:
                errors[number] = str(error)
                continue
            assert frame.tag == video_bags.frame_id(number)
            # Colour has half the resolution, so edges may differ. A square at the wrong place has 1600 pixels.
            assert (cv2.absdiff(pixels, expected(number)).max(axis=2) > 60).sum() < 400
            numbers.append(number)
    assert times == sorted(times)
    return numbers, errors


def without(numbers):
    return [number for number in ALL if number not in numbers]


@CODECS
@pytest.mark.parametrize("message_type", [FFMPEG_PACKET, COMPRESSED_VIDEO])
@pytest.mark.parametrize("write", [video_bags.humble, video_bags.mcap_file, video_bags.ros1])
def test_each_frame_has_its_own_header_with_b_frames_too(tmp_path, write, message_type, codec):
    packets = moving_square(codec, B_FRAMES)
    assert [packet.number for packet in packets] != ALL
    assert read(write(tmp_path / "run", packets, message_type)) == (ALL, {})


@pytest.mark.parametrize(
    ("codec", "encoding"),
    [("h264", "libx264"), ("h264", "h264;yuv420p;bgr8;bgr8"), ("h264", "H.264"), ("h265", "hevc_nvenc")],
)
def test_the_codec_may_be_named_in_many_ways(tmp_path, codec, encoding):
    packets = [replace(packet, encoding=encoding, size=(0, 0)) for packet in moving_square(codec)[:2]]
    assert read(video_bags.humble(tmp_path / "run", packets)) == ([0, 1], {})


@CODECS
@pytest.mark.parametrize("options", ["bframes=0", B_FRAMES, OPEN_GOP])
def test_frames_before_the_first_key_frame_are_skipped(tmp_path, codec, options):
    packets = moving_square(codec, options)[3:]
    numbers, errors = read(video_bags.humble(tmp_path / "run", packets))
    assert numbers == ALL[KEY_INTERVAL:]
    assert set(errors) == {packet.number for packet in packets if packet.number < KEY_INTERVAL}
    assert all("start" in error for error in errors.values())


@CODECS
@pytest.mark.parametrize("message_type", [FFMPEG_PACKET, COMPRESSED_VIDEO])
@pytest.mark.parametrize("lost", [3, KEY_INTERVAL])
def test_after_a_lost_packet_frames_are_skipped_up_to_the_next_key_frame(tmp_path, codec, message_type, lost):
    packets = [packet for packet in moving_square(codec) if packet.number != lost]
    numbers, errors = read(video_bags.humble(tmp_path / "run", packets, message_type))
    next_key_frame = (lost // KEY_INTERVAL + 1) * KEY_INTERVAL
    assert numbers == without(range(lost, next_key_frame))
    assert sorted(errors) == ALL[lost + 1 : next_key_frame] and all("lost" in error for error in errors.values())


def test_a_loss_shows_behind_scaling_lists_too():
    # x264 writes its lists into the PPS, so here is an SPS with a flat list of 4x4, an ended one and an absent rest.
    def unit(first_byte, bits):
        bits = bits.replace(" ", "") + "1"
        return b"\0\0\1" + bytes([first_byte]) + int(bits.ljust(80, "0"), 2).to_bytes(10, "big")

    sps = unit(0x67, f"01100100 {'0' * 8} 00011110 1 010 1 1 0 1 1{'1' * 16} 1 000010001 000000 011")
    detector = H264LossDetector()
    slices = [unit(0x41, f"1 1 1 {frame_num:06b}") for frame_num in (62, 63, 0, 2)]
    assert [detector.follows_loss(data) for data in (sps, *slices)] == [False, False, False, False, True]


@CODECS
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"data": b"no video"}, "damaged"),
        ({"data": b""}, "empty"),
        ({"encoding": "theora"}, "'theora', and only H.264 and H.265 are read"),
        ({"size": (60_000, 60_000)}, "60000x60000; the limit is"),
    ],
)
def test_a_bad_packet_costs_the_frames_up_to_the_next_key_frame(tmp_path, codec, fields, reason):
    numbers, errors = read(video_bags.humble(tmp_path / "run", changed(moving_square(codec), 3, **fields)))
    assert (numbers, sorted(errors)) == (without(range(3, KEY_INTERVAL)), ALL[3:KEY_INTERVAL])
    assert reason in errors[3]


def test_so_does_a_message_that_cannot_be_read_or_a_cut_off_key_frame(tmp_path):
    packets = list(moving_square())
    packets[3] = b"\0\1\0\0"
    packets[16] = replace(packets[16], data=packets[16].data[:-30])
    numbers, errors = read(video_bags.humble(tmp_path / "run", packets))
    assert numbers == [0, 1, 2, *ALL[8:16]] and f"is no {FFMPEG_PACKET}" in errors[None]


@pytest.mark.parametrize("options", ["bframes=0", B_FRAMES])
def test_an_h264_frame_that_lacks_a_slice_is_not_taken_as_the_decoder_patches_it(tmp_path, options):
    packets = moving_square("h264", f"{options}:slices=2")
    data = packets[0].data
    numbers, errors = read(
        video_bags.humble(tmp_path / "run", changed(packets, 0, data=data[: data.rindex(b"\0\0\1")]))
    )
    assert (numbers, sorted(errors)) == (ALL[KEY_INTERVAL:], ALL[:KEY_INTERVAL])


@CODECS
def test_parameter_sets_in_a_message_of_their_own_are_no_frame(tmp_path, codec):
    first, *others = moving_square(codec)[:3]
    slice_start = first.data.rindex(b"\0\0\1")
    packets = [replace(first, data=first.data[:slice_start]), replace(first, data=first.data[slice_start:]), *others]
    assert read(video_bags.humble(tmp_path / "run", packets)) == ([0, 1, 2], {})


def test_the_size_and_the_codec_may_change(tmp_path):
    def expected(number):
        return picture(number)[: 322 // (1 + number // 4 % 2) // 2 * 2, : 250 if number < 8 else 320]

    packets = []
    for first, codec in ((0, "h264"), (4, "h264"), (8, "h265"), (12, "h265")):
        packets += encode([expected(first + index) for index in range(4)], codec, B_FRAMES, first)
    assert read(video_bags.humble(tmp_path / "run", packets), expected) == (ALL[:16], {})


def test_a_video_goes_on_across_split_files(tmp_path):
    path = bags.split(tmp_path / "run", video_bags.records(moving_square("h264", B_FRAMES)), parts=5)
    assert read(path) == (ALL, {})


@pytest.mark.parametrize("encoding", ["mono8", "bayer_rggb8"])
def test_one_channel_that_was_put_into_the_luma_plane_is_not_green(tmp_path, encoding):
    scene = np.full((64, 96, 3), 200 if encoding == "mono8" else (0, 0, 200), np.uint8)
    planes = np.vstack([in_encoding(scene, encoding).reshape(64, 96), np.zeros((32, 96), np.uint8)])
    (packet,) = encode([av.VideoFrame.from_ndarray(planes, "yuv420p")])
    packet = replace(packet, encoding=f"h264;yuv420p;{encoding};{encoding}")
    assert read(video_bags.humble(tmp_path / "run", [packet]), lambda _: scene) == ([0], {})


def test_images_are_preferred_to_a_video_and_a_video_to_depth(tmp_path, model):
    video = video_bags.records(moving_square()[:2], topic="/video")
    depth = [("/depth", 5, bags.image(np.zeros((4, 4), np.uint16), 5, encoding="16UC1"))]
    assert result_of("eval", bags.humble(tmp_path / "a", video + depth), *model)["sources"][0]["topic"] == "/video"
    both = bags.humble(tmp_path / "b", video + bags.frames([0]))
    assert result_of("eval", both, *model)["sources"][0]["topic"] == CAMERA
    assert result_of("eval", both, "--topic", "/video", *model)["frames"]["processed"] == 2
    two = bags.humble(tmp_path / "c", video + video_bags.records(moving_square()[:1], COMPRESSED_VIDEO))
    assert "/video  (h264 video, 2 messages)" in refusal("eval", two, *model)


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    path = video_bags.humble(tmp_path / "run", moving_square())
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DetectorError, match=r"av is not installed.*pip install '\.\[eval\]'"):
        read(path)


@pytest.fixture
def labelled_bag(tmp_path):
    """A bag with B-frames that starts five frames before a key frame."""
    return bags.humble(tmp_path / "run", video_bags.records(moving_square("h265", B_FRAMES)[3:]) + ground_truth(ALL))


def test_eval_scores_the_frames_that_can_be_read(labelled_bag, tmp_path, model):
    arguments = ("eval", labelled_bag, "--labels", GROUND_TRUTH, *model, "--checkpoints", tmp_path / "checkpoints")
    result = result_of(*arguments)
    assert result["frames"] == {"read": 21, "processed": 16, "skipped": 5, "labelled": 16}
    assert (result["metrics"]["AP50"], result["metrics"]["working"]["misses"]) == (pytest.approx(1), 0)
    assert "starts between key frames" in result["sources"][0]["skipped"][0]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert without_timing(result_of(*arguments)) == without_timing(result)


def test_a_report_shows_the_frame_in_which_an_object_was_missed(tmp_path, model):
    labels = [(GROUND_TRUTH, 1, bags.boxes(bags.stamp(5), ("red", [0, 200, 40, 240])))]
    path = bags.humble(tmp_path / "run", video_bags.records(moving_square("h264", B_FRAMES)) + labels)
    command("eval", path, "--labels", GROUND_TRUTH, *model, "--report", tmp_path / "report.html")
    jpeg = re.search(r"data:image/jpeg;base64,([\w+/=]+)", (tmp_path / "report.html").read_text())[1]
    shown = cv2.imdecode(np.frombuffer(base64.b64decode(jpeg), np.uint8), cv2.IMREAD_COLOR)
    assert cv2.absdiff(shown, picture(5)).mean() < 0.5


def test_extract_writes_every_nth_frame(labelled_bag, tmp_path, model):
    command("extract", labelled_bag, "-o", tmp_path / "out", "--every", 4, *model)
    images = json.loads((tmp_path / "out/instances.json").read_text())["images"]
    numbers = [11, 15, 19, 23]
    assert [image["frame_id"] for image in images] == [video_bags.frame_id(number) for number in numbers]
    for image, number in zip(images, numbers, strict=True):
        pixels = cv2.imread(str(tmp_path / "out/images" / image["file_name"]))
        assert cv2.absdiff(pixels, picture(number)).mean() < 0.5


@pytest.mark.extended
def test_compare_and_quantize_read_it_too(labelled_bag, spotter, tmp_path, model):
    other = shutil.copy(spotter, tmp_path / "other.onnx")
    assert "AP" in command("compare", labelled_bag, "--labels", GROUND_TRUTH, *model, "--model", other).out
    result = result_of("quantize", labelled_bag, "--model", spotter, "-o", tmp_path / "int8.onnx")
    assert result["boxes"]["common"] > 0
