"""What cameras send, through real topics."""

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import Image

from jsk_dl_perception.graph.ir import Builder
from support import cameras
from support.detector_node import RED, next_status, result_for, set_parameters, start_and_connect
from support.exports import finish, saved
from support.machine import peak_memory
from support.ros import boxes, compressed_image, encoded_image, header, image, labels
from support.spotter import scene

JPEG, PNG = (cv2.imencode(suffix, RED)[1].tobytes() for suffix in (".jpg", ".png"))
LAYOUTS = [{}, {"padding": 7}, {"padding": 5, "big_endian": True}]


def assert_refused(peer, node, camera, message, reason):
    """Publish a bad frame, and wait until the node has logged the reason."""
    camera.publish(message)
    peer.until(lambda: reason in node.output)


def test_a_red_scene_is_red_in_every_encoding(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter, score_thresh=0.7)
    for encoding in cameras.ENCODINGS:
        found = result_for(peer, camera, results, encoded_image(RED, encoding, padding=7))
        # Grey has as much green and blue as red, and the first of equal classes wins.
        assert (encoding, labels(found), boxes(found)) == (encoding, ["red"], [[80, 40, 120, 80]])


def test_the_node_sees_the_colours_that_cv_bridge_gives(peer, spotter):
    expected = cameras.cv_bridge_results()
    _, camera, _ = start_and_connect(peer, model=spotter, score_thresh=1)
    overlays = peer.listen(Image, "detector/image")
    peer.connect(camera, overlays, image(RED))
    for encoding in cameras.ENCODINGS:
        for layout in LAYOUTS:
            seen = result_for(peer, camera, overlays, encoded_image(cameras.NOISE, encoding, **layout))
            np.testing.assert_array_equal(np.reshape(seen.data, cameras.NOISE.shape), expected[encoding], encoding)


@pytest.mark.extended
def test_an_encoding_that_is_not_built_in_goes_through_a_cv_bridge_that_works(peer, spotter, shadow):
    shadow("cv_bridge", cameras.debians_cv_bridge())
    node, camera, results = start_and_connect(peer, model=spotter)
    assert labels(result_for(peer, camera, results, encoded_image(RED, "16UC3"))) == ["red"]
    assert_refused(peer, node, camera, image(RED, encoding="hsv8"), "cv_bridge cannot read it either")
    assert_refused(peer, node, camera, image(RED, encoding="8SC3"), "cv_bridge reads it as int8")


def test_a_cv_bridge_that_crashes_is_never_loaded(peer, spotter, shadow):
    shadow("cv_bridge", "import os; os.abort()")
    node, camera, results = start_and_connect(peer, model=spotter)
    assert_refused(peer, node, camera, encoded_image(RED, "16UC3"), "cv_bridge might read it, but does not work here")
    assert labels(result_for(peer, camera, results, image(RED))) == ["red"]


@pytest.mark.extended
def test_bad_frames_are_counted_and_named_once_and_the_next_is_served(peer, spotter):
    node, camera, results = start_and_connect(peer, model=spotter)
    dropped = int(next_status(peer)[1]["frames_dropped"])
    bad = {
        "but its data has 307200": {"height": 999},
        "the frame is empty (0x0)": {"width": 0, "height": 0},
        "step is 0": {"step": 0},
        "unknown encoding 'hsv8'": {"encoding": "hsv8"},
        "16UC1 is a depth image": {"encoding": "16UC1"},
        "the frame is 60000x60000; the limit is": {"width": 60_000, "height": 60_000, "step": 180_000},
    }
    for reason, changes in bad.items():
        assert_refused(peer, node, camera, image(RED, **changes), reason)
    for _ in range(9):
        camera.publish(image(RED, encoding="32FC1"))
        peer.spin(0.05)
    status, _ = next_status(
        peer, lambda _, values: int(values["frames_failed"]) + int(values["frames_dropped"]) == 15 + dropped
    )
    assert (results, status.level, node.output.count("32FC1 is a depth")) == ([], DiagnosticStatus.ERROR, 1)
    assert labels(result_for(peer, camera, results, image(RED))) == ["red"]


def test_compressed_frames_good_and_bad(peer, spotter):
    node, camera, results = start_and_connect(peer, compressed_image(JPEG), model=spotter)
    for data, image_format in [
        (JPEG, "jpeg"),
        (JPEG, "jpg"),
        (PNG, "png"),
        (JPEG, "rgb8; jpeg compressed bgr8"),
        (PNG, ""),
    ]:
        assert labels(result_for(peer, camera, results, compressed_image(data, image_format))) == ["red"]
    results.clear()
    before = peak_memory(node.process)
    for message, reason in [
        (compressed_image(b"nonsense"), "is not an image that can be decoded"),
        (compressed_image(JPEG[:-99]), "it is cut off"),
        (compressed_image(bytes(12) + PNG, "16UC1; compressedDepth png"), "is a depth image"),
        (compressed_image(cameras.image_stating_size(".jpg", 9000)), "the frame is 9000x9000; the limit is"),
        (compressed_image(cameras.image_stating_size(".png", 30_000), "png"), "far above the limit"),
    ]:
        assert_refused(peer, node, camera, message, reason)
    assert results == [] and peak_memory(node.process) < before + (100 << 20)
    next_status(peer, lambda _, values: values["frames_failed"] == "5")
    assert labels(result_for(peer, camera, results, compressed_image(JPEG))) == ["red"]


def test_a_dropped_frame_is_never_decoded(peer, spotter):
    _, camera, results = start_and_connect(peer, compressed_image(JPEG), model=spotter)
    _, before = next_status(peer)
    assert set_parameters(peer, max_rate=0.001).successful
    for message in [compressed_image(b"nonsense")] * 3 + [compressed_image(JPEG, number=1)]:
        camera.publish(message)
    next_status(peer, lambda _, values: int(values["frames_dropped"]) == int(before["frames_dropped"]) + 3)
    assert set_parameters(peer, max_rate=0).successful
    assert [result.header for result in peer.until(lambda: results)] == [header(1)]
    assert next_status(peer)[1]["frames_failed"] == "0"


def test_boxes_are_in_the_pixels_of_each_frame_as_its_size_changes(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter, score_thresh=0.7)
    for size, left, top in [
        ((1280, 720), 480, 200),
        ((480, 640), 160, 560),
        ((641, 479), 80, 160),
        ((1280, 720), 0, 40),
    ]:
        found = result_for(peer, camera, results, image(scene(("green", left, top), size=size)))
        side = max(size) // 8
        np.testing.assert_allclose(boxes(found), [[left, top, left + side, top + side]], atol=1)


def test_a_thin_pole_is_kept_and_nms_is_per_class(peer, tmp_path):
    # The centre, the size, and a score for each class.
    candidates = [[101, 230, 2, 60, 0.9, 0], [101, 231, 2, 60, 0.8, 0], [101, 230, 2, 60, 0, 0.7]]
    table = np.zeros((1, 6, 8400))
    table[0, :, :3] = np.transpose(candidates)
    builder = Builder()
    builder.op("Identity", table, output="out")
    model = saved(finish(builder, ["out"], (1, 3, 640, 640)), tmp_path, "label_names: [pole, post]")
    _, camera, results = start_and_connect(peer, model=model)
    found = result_for(peer, camera, results, image(scene(size=(1280, 720))))
    assert (labels(found), boxes(found)) == (["pole", "post"], [[200, 120, 204, 240]] * 2)
