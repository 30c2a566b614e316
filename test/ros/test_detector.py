"""The node as a process of its own, through real topics and services."""

import time
from array import array
from functools import partial

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rcl_interfaces.srv import DescribeParameters, GetParameters
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionInfo

from jsk_dl_perception.settings import NODE
from support.detector_node import RED, ask, connected, next_status, set_parameters, transit
from support.machine import processes, wait_for
from support.ros import header, image, labels
from support.spotter import scene

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def test_each_frame_gets_one_result_with_its_header(peer, spotter):
    _, camera, results = connected(peer, model=spotter)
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
    assert (found.header, box.center.position.x, box.center.position.y, box.size_x, box.size_y) == (
        header(0),
        100,
        60,
        40,
        40,
    )
    assert found.results[0].hypothesis.score == pytest.approx(0.924, abs=0.001)

    names = peer.listen(LabelInfo, "detector/label_info", LATCHED)
    info = peer.listen(VisionInfo, "detector/vision_info", LATCHED)
    peer.until(lambda: names and info)
    assert [(entry.class_id, entry.class_name) for entry in names[0].class_map] == [
        (0, "red"),
        (1, "green"),
        (2, "blue"),
    ]
    assert (names[0].threshold, info[0].method) == (0.25, str(spotter))

    overlays = peer.listen(Image, "detector/image")
    peer.until(lambda: camera.publish(image(RED[..., ::-1], 7, encoding="rgb8")) or peer.spin(0.2) or overlays)
    drawn = np.reshape(overlays[0].data, RED.shape)
    assert (overlays[0].header, overlays[0].encoding, drawn[60, 100].tolist()) == (header(7), "bgr8", [0, 0, 255])
    assert (drawn != RED).any()


def test_the_overlay_is_drawn_only_for_a_subscriber(peer, monkeypatch):
    from jsk_dl_perception.ros.detector import outputs

    drawn = []
    monkeypatch.setattr(outputs, "draw", lambda frame, *_: drawn.append(frame) or RED)
    topics = outputs.Outputs(peer)
    topics.publish_overlay("unwatched", None, (), header(0))
    overlays = peer.listen(Image, "~/image")
    peer.until(lambda: topics.publish_overlay("watched", None, (), header(0)) or overlays)
    assert set(drawn) == {"watched"}


def test_the_subscription_follows_the_cameras_reliability_and_type(peer, spotter):
    node = peer.run(model=spotter)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.until(lambda: "detecting on" in node.output)
    jpeg = CompressedImage(format="", data=array("B", cv2.imencode(".jpg", RED)[1].tobytes()))
    for message, qos, reliability in [
        (image(RED), qos_profile_sensor_data, ReliabilityPolicy.BEST_EFFORT),
        (image(RED), 5, ReliabilityPolicy.RELIABLE),
        (jpeg, 5, ReliabilityPolicy.RELIABLE),
    ]:
        camera = peer.create_publisher(type(message), "image", qos)
        peer.connect(camera, results, message)
        assert labels(ask(peer, camera, results, message)) == ["red"]
        (subscription,) = peer.get_subscriptions_info_by_topic(camera.topic_name)
        assert subscription.qos_profile.reliability == reliability
        peer.destroy_publisher(camera)


def test_the_newest_frame_wins_and_drops_are_counted(peer, slow_spotter):
    _, camera, results = connected(peer, model=slow_spotter, cpu_threads=1)
    _, before = next_status(peer)
    for number in range(1, 31):
        camera.publish(image(RED[::5, ::5], number))
        peer.spin(0.03)
    answered = len(results)
    peer.until(lambda: results and results[-1].header.stamp.sec == 30)
    # No queue has built up: one result was on its way, one frame was running, and the last one waited.
    assert len(results) - answered <= 3
    status, after = next_status(
        peer, lambda _, values: int(values["frames_processed"]) == int(before["frames_processed"]) + len(results)
    )
    change = {
        key: int(after[f"frames_{key}"]) - int(before[f"frames_{key}"]) for key in ("received", "dropped", "failed")
    }
    assert len(results) < 20 and change == {"received": 30, "dropped": 30 - len(results), "failed": 0}
    assert (status.level, status.hardware_id, after["device"]) == (DiagnosticStatus.OK, "cpu", "cpu")


def test_max_rate_caps_the_rate_that_diagnostics_reports(peer, spotter):
    _, camera, results = connected(peer, model=spotter, max_rate=4)
    began = time.monotonic()
    peer.create_timer(0.02, lambda: camera.publish(image(RED[::5, ::5])))
    peer.spin(1.5)
    _, values = next_status(peer)
    assert 2 <= len(results) <= (time.monotonic() - began) * 4 + 1
    assert 0 < float(values["rate_hz"]) <= 5.5 and float(values["latency_ms"]) > 0


def test_a_missing_camera_is_explained(peer, spotter):
    peer.create_publisher(Image, "other/image_raw", 1)
    node = peer.run(model=spotter)
    topic = f"{peer.get_namespace()}/image"
    peer.until(
        lambda: f"nothing publishes {topic}; image topics: {peer.get_namespace()}/other/image_raw\n" in node.output
    )
    wrong = peer.create_publisher(String, "image", 1)
    peer.until(lambda: f"{topic} carries std_msgs/msg/String" in node.output)
    peer.destroy_publisher(wrong)
    peer.create_publisher(Image, "image", 1)
    peer.until(lambda: f"{topic} has a publisher, but no frame has come" in node.output)
    assert next_status(peer)[0].level == DiagnosticStatus.WARN


def test_parameters_are_described_checked_and_live(peer, spotter):
    _, camera, results = connected(peer, model=spotter, score_thresh=0, max_detections=1)
    described = {
        d.name: d for d in peer.call(DescribeParameters, "detector/describe_parameters", names=list(NODE)).descriptors
    }
    assert all(described[name].description and described[name].additional_constraints for name in NODE)
    assert (
        described["score_thresh"].floating_point_range[0].to_value,
        described["cpu_threads"].integer_range[0].from_value,
    ) == (1, 1)

    both = image(scene(("red", 0, 0), ("blue", 40, 0)))
    assert set_parameters(peer, score_thresh=0.5, max_detections=9, classes=["blue"]).successful
    assert labels(ask(peer, camera, results, both)) == ["blue"]
    for values, reason in [
        ({"score_thresh": 7}, "from 0 to 1"),
        ({"score_thresh": 1.5}, "score_thresh"),
        ({"score_thresh": 1, "classes": ["bleu"]}, "did you mean 'blue'"),
        ({"depth": "depth"}, "clean it up first"),
        ({"score_tresh": 1}, "did you mean 'score_thresh'"),
    ]:
        result = set_parameters(peer, **values)
        assert not result.successful and reason in result.reason
    assert labels(ask(peer, camera, results, both)) == ["blue"]
    assert set_parameters(peer, classes="").successful
    assert labels(ask(peer, camera, results, both)) == ["red", "blue"]
    assert set_parameters(peer, score_thresh=1).successful
    assert labels(ask(peer, camera, results, both)) == []


def test_a_lifecycle_manager_can_drive_it_and_cannot_crash_it(peer, spotter):
    change = partial(transit, peer)
    node = peer.run(model="absent.onnx", autostart="false")
    camera = peer.create_publisher(Image, "image", 10)
    results = peer.listen(Detection2DArray, "detector/detections")
    assert change("activate") == (False, "unconfigured")
    assert change("configure")[1] == "unconfigured" and "cannot read the model" in node.output
    assert set_parameters(peer, model=str(spotter)).successful
    for _ in range(2):
        assert [change("configure"), change("activate")] == [(True, "inactive"), (True, "active")]
        peer.connect(camera, results, image(RED))
        assert change("deactivate") == (True, "inactive")
        camera.publish(image(RED))
        peer.spin(0.5)
        assert results == [] and processes("server")
        assert change("cleanup") == (True, "unconfigured")
        wait_for(lambda: not processes("server"))
    assert change("unconfigured_shutdown") == (True, "finalized")


def test_the_fallback_is_a_warning_in_the_log_and_in_diagnostics(peer, spotter):
    node = peer.run(model=spotter, device="cuda:99", use_sim_time="true", score_tresh=0.5)
    peer.create_publisher(Image, "image", 1)
    status, values = next_status(peer, lambda status, _: status.message.startswith("on the CPU: "))
    assert (status.level, values["device"]) == (DiagnosticStatus.WARN, "cpu")
    assert (values["rung"], values["rung_reason"]) == (
        "cpu",
        values["fallback_reason"],
    ) and "Remedy: " in status.message
    assert any("[WARN]" in line and values["fallback_reason"] in line for line in node.output.splitlines())
    assert "did you mean 'score_thresh'" in node.output


@pytest.mark.parametrize(
    ("parameters", "status", "message"),
    [
        ({"model": "absent.onnx"}, 2, "cannot read the model"),
        ({"score_thresh": 1.5}, 2, "score_thresh must be a number from 0 to 1"),
        ({"precision": "int8"}, 2, "precision must be auto, fp16 or fp32"),
        ({"device": "cuda:99", "cpu_fallback": "false"}, 1, "cannot run on cuda:99"),
    ],
)
def test_a_failed_start_exits_non_zero_with_the_reason(peer, spotter, parameters, status, message):
    node = peer.run(**{"model": spotter, **parameters})
    assert node.process.wait(60) == status
    assert message in node.output and "Traceback" not in node.output


@pytest.mark.parametrize(
    ("executable", "model"), [("ssd_object_detector", "ssd-mobilenet-v1"), ("yolo_object_detector", "yolox-nano")]
)
def test_the_named_nodes_have_their_default_models(peer, executable, model):
    peer.run(executable, autostart="false")
    assert peer.call(GetParameters, f"{executable}/get_parameters", names=["model"]).values[0].string_value == model
