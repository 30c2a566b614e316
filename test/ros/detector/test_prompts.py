"""An open-vocabulary model in a real node."""

import numpy as np
import pytest
from rcl_interfaces.srv import GetParameters, SetParameters
from vision_msgs.msg import LabelInfo

from support.depth_camera import DepthCamera, camera_info
from support.detector_node import parameter_messages, result_for, set_parameters, start_and_connect
from support.networks import noise
from support.ros import LATCHED, image, labels, track_ids
from support.scenes import Lens

PIXELS = noise(160, 120).pixels


def thresholds_of(peer):
    values = peer.call(GetParameters, "detector/get_parameters", names=["score_thresh", "track_thresh"]).values
    return [value.double_value for value in values]


def test_new_words_take_effect_between_two_frames_without_a_load(peer, owlvit):
    node, camera, results = start_and_connect(peer, image(PIXELS), model=owlvit, label_names="a dog")
    infos = peer.listen(LabelInfo, "detector/label_info", LATCHED)
    changes = parameter_messages(label_names=["a red cup", "a box"])
    change = peer.begin_call(SetParameters, "detector/set_parameters", parameters=changes)
    seen = []
    while not seen or not change.done():
        seen.append(set(labels(result_for(peer, camera, results, image(PIXELS)))))
    assert change.result().results[0].successful
    new = set(labels(result_for(peer, camera, results, image(PIXELS))))
    assert new and new <= {"a red cup", "a box"}
    assert seen == [{"a dog"}] * seen.count({"a dog"}) + [new] * seen.count(new)
    peer.until(lambda: infos and [each.class_name for each in infos[-1].class_map] == ["a red cup", "a box"])
    assert infos[-1].threshold == pytest.approx(0.1)

    assert "the limit is 14" in set_parameters(peer, label_names="cup " * 15).reason
    assert "none of the model's 1 classes" in set_parameters(peer, label_names="dog", classes="a box").reason
    assert set(labels(result_for(peer, camera, results, image(PIXELS)))) == new
    assert node.output.count("loading") == 1


def test_thresholds_that_are_unset_follow_the_model(peer, owlvit, spotter):
    start_and_connect(peer, image(PIXELS), model=owlvit, label_names="a dog")
    assert thresholds_of(peer) == [0.1, 0.15]
    assert set_parameters(peer, model=str(spotter), label_names="").successful
    assert thresholds_of(peer) == [0.25, 0.7]
    assert set_parameters(peer, model=str(owlvit), label_names="a cup", score_thresh=0.25).successful
    assert thresholds_of(peer) == [0.25, 0.15]
    assert set_parameters(peer, score_thresh="").successful
    assert thresholds_of(peer) == [0.1, 0.15]


@pytest.mark.extended
def test_its_objects_get_ids_and_places(peer, owlvit):
    lens = Lens()
    peer.run(model=owlvit, label_names="a dog", track="true", depth="depth/image")
    camera = DepthCamera(peer)
    camera.latch("camera_info", camera_info(lens))
    width, height = lens.size
    found = camera.connect(noise(width, height).pixels, np.full((height, width), 2.0))
    assert set(labels(found)) == {"a dog"} and track_ids(found)[0]
    assert found.detections[0].bbox.center.position.z == pytest.approx(2, abs=0.01)
