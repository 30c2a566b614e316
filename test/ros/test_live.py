"""What can be changed while frames flow."""

import os
import shutil
import signal
from itertools import groupby

import cv2
import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus
from rcl_interfaces.srv import GetParameters, SetParameters, SetParametersAtomically
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo

from support import spotter as spotters
from support.depth_camera import LATCHED
from support.detector_node import RED, ask, changes_of, connected, next_status, set_parameters, transit
from support.machine import processes, wait_for
from support.ros import header, ids, image, image_at, labels
from support.spotter import scene


def begin_change(peer, **values):
    return peer.begin_call(
        SetParametersAtomically, "detector/set_parameters_atomically", parameters=changes_of(**values)
    )


def test_ten_swaps_under_load_lose_no_frame(peer, spotter, on_device, tmp_path):
    models = [spotters.write(tmp_path / f"{n}.onnx", names=(f"m{n}", "g", "b"), gain=8 + n / 9) for n in range(10)]
    models[4].write_bytes(models[4].read_bytes()[:900])
    # Reading this one lasts until the test writes it.
    models[7] = tmp_path / "held.yaml"
    os.mkfifo(models[7])
    _, camera, results = connected(peer, model=spotter, **on_device)
    names = peer.listen(LabelInfo, "detector/label_info", LATCHED)
    before = next_status(peer)[1]
    # Each result brings the next frame, so the node is never idle, and none may be dropped.
    flow = peer.create_subscription(
        Detection2DArray, "detector/detections", lambda found: camera.publish(image(RED, found.header.stamp.sec + 1)), 9
    )
    peer.spin(0.5)
    camera.publish(image(RED, 0))

    def goes_on():
        count = len(results)
        peer.until(lambda: len(results) > count + 10)

    for number, model in enumerate(models):
        answer = begin_change(peer, model=str(model))
        if number == 7:
            with model.open("w") as held:
                goes_on()
                assert not answer.done() and next_status(peer)[1]["model"] == str(models[6])
                held.write("weights: 7.onnx")
        peer.until(answer.done)
        result = answer.result().result
        running = 3 if number == 4 else number
        assert result.successful == (number != 4) and (result.successful or "4.onnx" in result.reason)
        assert peer.call(GetParameters, "detector/get_parameters", names=["model"]).values[0].string_value == str(
            models[running]
        )
        goes_on()
        assert labels(results[-1]) == [names[-1].class_map[0].class_name] == [f"m{running}"]
    peer.destroy_subscription(flow)
    after = next_status(peer)[1]
    print(f"measured: {len(results)} frames in a row were answered")
    assert [result.header for result in results] == [header(number) for number in range(len(results))]
    assert [name for (name,), _ in groupby(map(labels, results))] == ["red", *(f"m{n}" for n in range(10) if n != 4)]
    assert all(after[key] == before[key] for key in ("frames_dropped", "frames_failed", "worker_faults"))
    assert transit(peer, "deactivate")[0] and transit(peer, "cleanup")[0]
    # The worker ends only when none of the ten is held.
    wait_for(lambda: not processes("server"))


def test_names_and_classes_must_fit_the_new_model_and_can_change_with_it(peer, spotter, tmp_path):
    model = shutil.copy(spotter, tmp_path / "model.onnx")
    node, camera, results = connected(peer, model=model, classes="red", track="true")
    track = ids(ask(peer, camera, results, image(RED)))
    other = str(spotters.write(tmp_path / "other.onnx", names=("rot", "green", "blau")))
    assert "none of the model's 3 classes is 'red'" in set_parameters(peer, model=other).reason
    assert "has 80 names" in set_parameters(peer, label_names="coco").reason
    assert "cannot run on cuda:99" in set_parameters(peer, device="cuda:99", cpu_fallback=False).reason
    assert "the change of model is refused" in node.output
    # As `ros2 param load` sends them.
    changes = changes_of(classes=["rot"], max_rate=-1, model=other, score_thresh=0.5)
    answers = peer.call(SetParameters, "detector/set_parameters", parameters=changes).results
    assert [answer.successful for answer in answers] == [True, False, True, True]
    found = ask(peer, camera, results, image(RED))
    assert labels(found) == ["rot"] and ids(found) != track

    assert set_parameters(peer, classes="", track_timeout=600).successful
    green = image(scene(("green", 0, 0)))
    track = [ids(ask(peer, camera, results, green)) for _ in range(2)][-1]
    spotters.write(tmp_path / "other.onnx", gain=9.0)
    assert set_parameters(peer, model=other).successful
    found = ask(peer, camera, results, green)
    assert found.detections[0].results[0].hypothesis.score > 0.95 and ids(found) == track != [""]


def test_a_load_that_lasts_stops_neither_a_cleanup_nor_the_exit(peer, spotter, tmp_path):
    os.mkfifo(held := tmp_path / "held.yaml")
    node, _, _ = connected(peer, model=spotter)
    answer = begin_change(peer, model=str(held))
    with held.open("w") as file:
        assert transit(peer, "deactivate")[0] and transit(peer, "cleanup")[0]
        file.write(f"weights: {spotter}")
    peer.until(answer.done)
    assert "cleaned up while the model loaded" in answer.result().result.reason
    wait_for(lambda: not processes("server"))
    assert transit(peer, "configure")[0]
    begin_change(peer, model=str(held))
    with held.open("w"):
        assert node.stop(signal.SIGTERM) == 0 and "Traceback" not in node.output


def test_tracks_follow_the_stamps(peer, spotter):
    _, camera, results = connected(peer, model=spotter)

    def track(seconds, pixels=RED):
        return ids(ask(peer, camera, results, image_at(pixels, seconds)))

    assert track(99) == [""] and set_parameters(peer, track=True).successful
    # Dropped frames and a late one; ten seconds of nothing; no frames for as long; a rewind.
    assert [track(seconds) for seconds in (100, 100.1, 101.5, 101.48, 101.6)] == [["1"]] * 5
    assert [track(102 + step, scene()) for step in range(10)] == [[]] * 10
    assert [track(seconds) for seconds in (112, 112.1, 122, 122.1, 121.5, 121.6)] == [[n] for n in "223344"]
    # Too weak to be published, but it keeps the track.
    assert [track(122 + step, np.uint8(RED * 0.5)) for step in range(4)] == [[]] * 4 and track(126) == ["4"]
    assert transit(peer, "deactivate")[0] and transit(peer, "activate")[0]
    peer.until(lambda: camera.publish(image_at(RED, 126.1)) or peer.spin(0.2) or len(results) > 1)
    assert ids(results[-1]) == ["4"]
    # A driver that sets no stamps.
    assert [track(0), track(0), set_parameters(peer, track_timeout=0.2).successful] == [["5"], ["5"], True]
    peer.spin(0.3)
    assert track(0) == ["6"]


def test_a_lazy_node_subscribes_only_while_someone_listens(peer, spotter):
    node = peer.run(model=spotter, lazy="true", depth="depth")
    camera, depth = (peer.create_publisher(Image, topic, 1) for topic in ("image", "depth"))
    info = peer.create_publisher(CameraInfo, "camera_info", LATCHED)
    info.publish(CameraInfo())
    peer.listen(LabelInfo, "detector/label_info", LATCHED)

    def subscribed(*counts):
        peer.until(lambda: [each.get_subscription_count() for each in (camera, depth, info)] == list(counts))

    next_status(peer, lambda status, _: status.message == "resting, since nobody listens")
    peer.spin(3.5)
    subscribed(0, 0, 0)
    assert next_status(peer)[0].level == DiagnosticStatus.OK and "no frame has come" not in node.output
    for kind, topic, counts in [(Detection3DArray, "detections_3d", (1, 1, 1)), (Image, "image", (1, 0, 0))]:
        listener = peer.create_subscription(kind, f"detector/{topic}", print, 1)
        subscribed(*counts)
        peer.destroy_subscription(listener)
        subscribed(0, 0, 0)
    assert set_parameters(peer, lazy=False).successful
    subscribed(1, 1, 1)
    assert transit(peer, "deactivate")[0]
    subscribed(0, 0, 0)
    assert set_parameters(peer, lazy=True).successful and transit(peer, "activate")[0]

    overlays = peer.listen(CompressedImage, "detector/image/compressed")
    overlay = peer.until(lambda: camera.publish(image(RED, 7)) or peer.spin(0.2) or overlays)[0]
    assert (overlay.header, overlay.format) == (header(7), "bgr8; jpeg compressed bgr8")
    drawn = cv2.imdecode(np.asarray(overlay.data), cv2.IMREAD_COLOR)
    assert np.abs(drawn[60, 100] - np.array((0, 0, 255))).max() < 9 and drawn[26:40, 80:120].mean() > 99
