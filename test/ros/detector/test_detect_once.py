"""`on_demand` and `~/detect_once`."""

import time

import pytest
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from vision_msgs.msg import Detection2DArray

from support.depth_camera import DepthCamera, camera_info
from support.detector_node import RED, change_state, next_status, set_parameters
from support.ros import image, image_at, track_ids
from support.scenes import Board, Lens, render

SERVICE = "detector/detect_once"


def test_only_a_frame_taken_after_a_call_is_processed(peer, spotter):
    peer.run(model=spotter, on_demand="true", track="true")
    camera = peer.create_publisher(Image, "image", 10)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.until(lambda: camera.get_subscription_count() and peer.count_publishers("detector/detections"))
    camera.publish(image(RED))
    next_status(peer, lambda _, values: values["frames_dropped"] == "1")

    taken_before = image_at(RED, time.time())
    calls = [peer.begin_call(Trigger, SERVICE) for _ in range(2)]
    # A later service call shows that the node has taken both.
    set_parameters(peer, priority=1)
    camera.publish(taken_before)
    next_status(peer, lambda _, values: values["frames_dropped"] == "2")
    assert not results and not any(call.done() for call in calls)

    fresh = image_at(RED, time.time())
    for message in (fresh, image_at(RED, time.time())):
        camera.publish(message)
    peer.until(lambda: results and all(call.done() for call in calls))
    stamp = fresh.header.stamp
    answers = {(call.result().success, call.result().message) for call in calls}
    assert answers == {(True, f"objects: 1, stamp: {stamp.sec}.{stamp.nanosec:09d}")}
    next_status(peer, lambda _, values: (values["frames_dropped"], values["frames_processed"]) == ("3", "1"))
    assert [(each.header, track_ids(each)) for each in results] == [(fresh.header, ["1"])]

    # These stamps are from another clock.
    call = peer.begin_call(Trigger, SERVICE)
    peer.publish_until(call.done, camera, image(RED, 7, encoding="nonsense"))
    assert not call.result().success and "nonsense" in call.result().message

    call = peer.begin_call(Trigger, SERVICE)
    change_state(peer, "deactivate")
    assert not peer.until(call.result).success
    assert peer.call(Trigger, SERVICE).message == "the node is not active"


@pytest.mark.extended
def test_a_call_waits_for_3d_and_ends_with_the_cause_if_no_frame_comes(peer, outliner):
    peer.run(model=outliner, on_demand="true", depth="depth/image")
    camera = DepthCamera(peer)
    peer.until(lambda: camera.colour.get_subscription_count() and camera.depth.get_subscription_count())
    scene = render(Lens(), Board((0, 0, 2.0)))

    def call_with_frames():
        call = peer.begin_call(Trigger, SERVICE)
        camera.send_until(call.done, *scene)
        return call.result()

    answer = call_with_frames()
    assert not answer.success and "no CameraInfo has come" in answer.message
    camera.latch("camera_info", camera_info(Lens()))
    peer.until(lambda: call_with_frames().success)
    assert len(peer.until(lambda: camera.results_3d)[0].detections) == 1

    answer = peer.call(Trigger, SERVICE)
    assert not answer.success and "no result within 10 s" in answer.message and "no frame has come" in answer.message
