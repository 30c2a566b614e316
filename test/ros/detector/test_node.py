"""The node's start and lifecycle, as a process of its own."""

from functools import partial

import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from support.detector_node import RED, change_state, next_status, set_parameters
from support.machine import processes, wait_for
from support.ros import image


@pytest.mark.extended
def test_a_lifecycle_manager_can_drive_it_and_cannot_crash_it(peer, spotter):
    change = partial(change_state, peer)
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
    assert (values["rung"], values["rung_reason"]) == ("cpu", values["fallback_reason"])
    assert "Remedy: " in status.message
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
