"""Parameters, and changing them while frames flow."""

import os
import shutil
import signal
from itertools import groupby

import pytest
from rcl_interfaces.srv import DescribeParameters, GetParameters, SetParameters, SetParametersAtomically
from vision_msgs.msg import Detection2DArray, LabelInfo

from jsk_dl_perception.settings import NODE
from support import spotter as spotters
from support.detector_node import (
    RED,
    change_state,
    next_status,
    parameter_messages,
    result_for,
    set_parameters,
    start_and_connect,
)
from support.machine import processes, wait_for
from support.ros import LATCHED, header, image, labels, track_ids
from support.spotter import scene


def begin_change(peer, **values):
    return peer.begin_call(
        SetParametersAtomically, "detector/set_parameters_atomically", parameters=parameter_messages(**values)
    )


def test_parameters_are_described_checked_and_live(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter, score_thresh=0, max_detections=1)
    response = peer.call(DescribeParameters, "detector/describe_parameters", names=list(NODE))
    described = {descriptor.name: descriptor for descriptor in response.descriptors}
    assert all(described[name].description and described[name].additional_constraints for name in NODE)
    assert described["score_thresh"].floating_point_range[0].to_value == 1
    assert described["cpu_threads"].integer_range[0].from_value == 1

    both = image(scene(("red", 0, 0), ("blue", 40, 0)))
    assert set_parameters(peer, score_thresh=0.5, max_detections=9, classes=["blue"]).successful
    assert labels(result_for(peer, camera, results, both)) == ["blue"]
    for values, reason in [
        ({"score_thresh": 7}, "from 0 to 1"),
        ({"score_thresh": 1.5}, "score_thresh"),
        ({"score_thresh": 1, "classes": ["bleu"]}, "did you mean 'blue'"),
        ({"depth": "depth"}, "clean it up first"),
        ({"score_tresh": 1}, "did you mean 'score_thresh'"),
    ]:
        result = set_parameters(peer, **values)
        assert not result.successful and reason in result.reason
    assert labels(result_for(peer, camera, results, both)) == ["blue"]
    assert set_parameters(peer, classes="").successful
    assert labels(result_for(peer, camera, results, both)) == ["red", "blue"]
    assert set_parameters(peer, score_thresh=1).successful
    assert labels(result_for(peer, camera, results, both)) == []


@pytest.mark.extended
def test_ten_swaps_under_load_lose_no_frame(peer, spotter, on_device, tmp_path):
    models = [spotters.write(tmp_path / f"{n}.onnx", names=(f"m{n}", "g", "b"), gain=8 + n / 9) for n in range(10)]
    damaged = 4
    held_back = 7
    models[damaged].write_bytes(models[damaged].read_bytes()[:900])
    # Reading this one lasts until the test writes it.
    models[held_back] = tmp_path / "held.yaml"
    os.mkfifo(models[held_back])
    _, camera, results = start_and_connect(peer, model=spotter, **on_device)
    names = peer.listen(LabelInfo, "detector/label_info", LATCHED)
    before = next_status(peer)[1]
    # Each result brings the next frame, so the node is never idle, and none may be dropped.
    feedback = peer.create_subscription(
        Detection2DArray, "detector/detections", lambda found: camera.publish(image(RED, found.header.stamp.sec + 1)), 9
    )
    peer.spin(0.5)
    camera.publish(image(RED, 0))

    def wait_for_more_results():
        count = len(results)
        peer.until(lambda: len(results) > count + 10)

    for number, model in enumerate(models):
        answer = begin_change(peer, model=str(model))
        if number == held_back:
            with model.open("w") as held:
                wait_for_more_results()
                assert not answer.done() and next_status(peer)[1]["model"] == str(models[held_back - 1])
                held.write(f"weights: {held_back}.onnx")
        peer.until(answer.done)
        result = answer.result().result
        running = number - 1 if number == damaged else number
        assert result.successful == (number != damaged) and (result.successful or f"{damaged}.onnx" in result.reason)
        (parameter,) = peer.call(GetParameters, "detector/get_parameters", names=["model"]).values
        assert parameter.string_value == str(models[running])
        wait_for_more_results()
        assert labels(results[-1]) == [names[-1].class_map[0].class_name] == [f"m{running}"]
    peer.destroy_subscription(feedback)
    after = next_status(peer)[1]
    print(f"measured: {len(results)} frames in a row were answered")
    assert [result.header for result in results] == [header(number) for number in range(len(results))]
    assert [name for (name,), _ in groupby(map(labels, results))] == [
        "red",
        *(f"m{n}" for n in range(10) if n != damaged),
    ]
    assert all(after[key] == before[key] for key in ("frames_dropped", "frames_failed", "worker_faults"))
    assert change_state(peer, "deactivate")[0] and change_state(peer, "cleanup")[0]
    # The worker ends only when none of the ten is held.
    wait_for(lambda: not processes("server"))


@pytest.mark.extended
def test_names_and_classes_must_fit_the_new_model_and_can_change_with_it(peer, spotter, tmp_path):
    model = shutil.copy(spotter, tmp_path / "model.onnx")
    node, camera, results = start_and_connect(peer, model=model, classes="red", track="true", track_timeout="600.0")
    track = track_ids(result_for(peer, camera, results, image(RED)))
    other = str(spotters.write(tmp_path / "other.onnx", names=("rot", "green", "blau")))
    assert "none of the model's 3 classes is 'red'" in set_parameters(peer, model=other).reason
    assert "has 80 names" in set_parameters(peer, label_names="coco").reason
    assert "cannot run on cuda:99" in set_parameters(peer, device="cuda:99", cpu_fallback=False).reason
    assert "the change of model is refused" in node.output
    # As `ros2 param load` sends them.
    changes = parameter_messages(classes=["rot"], max_rate=-1, model=other, score_thresh=0.5)
    answers = peer.call(SetParameters, "detector/set_parameters", parameters=changes).results
    assert [answer.successful for answer in answers] == [True, False, True, True]
    found = result_for(peer, camera, results, image(RED))
    assert labels(found) == ["rot"] and track_ids(found) == track != [""]

    assert set_parameters(peer, classes="").successful
    green = image(scene(("green", 0, 0)))
    track = [track_ids(result_for(peer, camera, results, green)) for _ in range(2)][-1]
    spotters.write(tmp_path / "other.onnx", gain=9.0)
    assert set_parameters(peer, model=other).successful
    found = result_for(peer, camera, results, green)
    assert found.detections[0].results[0].hypothesis.score > 0.95 and track_ids(found) == track != [""]


def test_a_load_that_lasts_stops_neither_a_cleanup_nor_the_exit(peer, spotter, tmp_path):
    held = tmp_path / "held.yaml"
    os.mkfifo(held)
    node, _, _ = start_and_connect(peer, model=spotter)
    answer = begin_change(peer, model=str(held))
    with held.open("w") as file:
        assert change_state(peer, "deactivate")[0] and change_state(peer, "cleanup")[0]
        file.write(f"weights: {spotter}")
    peer.until(answer.done)
    assert "cleaned up while the model loaded" in answer.result().result.reason
    wait_for(lambda: not processes("server"))
    assert change_state(peer, "configure")[0]
    begin_change(peer, model=str(held))
    with held.open("w"):
        assert node.stop(signal.SIGTERM) == 0 and "Traceback" not in node.output
