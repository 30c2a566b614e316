"""The output topics."""

import numpy as np
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import LabelInfo, VisionInfo

from jsk_dl_perception import Detections
from jsk_dl_perception.ros import outputs
from support.detector_node import RED, start_and_connect
from support.ros import LATCHED, header, image, labels
from support.spotter import scene


def test_each_frame_gets_one_result_with_its_header(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter)
    for number, pixels in enumerate([RED, scene(), scene()]):
        camera.publish(image(pixels, number))
        peer.until(lambda number=number: len(results) > number)
    peer.spin(0.3)
    assert [(result.header, labels(result)) for result in results] == [
        (header(0), ["red"]),
        (header(1), []),
        (header(2), []),
    ]
    (found,) = results[0].detections
    box = found.bbox
    assert found.header == header(0)
    assert (box.center.position.x, box.center.position.y, box.size_x, box.size_y) == (100, 60, 40, 40)
    assert found.results[0].hypothesis.score == pytest.approx(0.924, abs=0.001)

    names = peer.listen(LabelInfo, "detector/label_info", LATCHED)
    info = peer.listen(VisionInfo, "detector/vision_info", LATCHED)
    peer.until(lambda: names and info)
    classes = [(entry.class_id, entry.class_name) for entry in names[0].class_map]
    assert classes == [(0, "red"), (1, "green"), (2, "blue")]
    assert (names[0].threshold, info[0].method) == (0.25, str(spotter))

    overlays = peer.listen(Image, "detector/image")
    peer.publish_until(lambda: overlays, camera, image(RED[..., ::-1], 7, encoding="rgb8"))
    drawn = np.reshape(overlays[0].data, RED.shape)
    assert (overlays[0].header, overlays[0].encoding, drawn[60, 100].tolist()) == (header(7), "bgr8", [0, 0, 255])
    assert (drawn != RED).any()


def test_the_overlay_is_drawn_only_for_a_subscriber(peer, monkeypatch):
    drawn = []

    def draw(frame, *_, **__):
        drawn.append(frame)
        return RED

    monkeypatch.setattr(outputs, "draw_detections", draw)
    publishers = outputs.ResultPublishers(peer, outputs.DETECTIONS_TOPIC, outputs.OPTIONAL_TOPICS)

    def publish(frame):
        publishers.publish_optional(outputs.FrameResult(frame, Detections.empty(), header(0)))

    publish("unwatched")
    overlays = peer.listen(Image, "~/image")
    peer.until(lambda: publish("watched") or overlays)
    assert set(drawn) == {"watched"}
