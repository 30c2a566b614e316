"""Darknet's models, against OpenCV's reader of the same files."""

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.model import PIXELS
from support import darknet_files as darknet
from support.darknet_files import CFG, NEW_HEADER, OLD_HEADER, SMALL, write
from support.exports import load
from support.machine import shared
from support.networks import assert_agrees, noise, prepare
from support.oracle import assert_same, corners_of, rows_of
from support.seeding import CANDIDATES, needs_opencv_4, photo

LARGE = ("csresnext50-panet-spp", "yolov3", "yolov3-spp", "yolov4", "yolov4-csp")
PUBLISHED = [
    "yolov2-tiny",
    "yolov3-tiny_3l",
    "yolov4-tiny",
    "yolov7-tiny",
    *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE),
]


def assert_agrees_with_opencv(weights, on_device):
    with Detector(weights, **CANDIDATES, **on_device) as detector:
        # OpenCV gives every candidate of a [yolo] head, but always runs NMS on those of a [region] head.
        detector.nms_thresh = 0.4 if "[region]" in weights.with_suffix(".cfg").read_text() else 1
        assert_same(rows_of(detector.detect(photo())), darknet.opencv_candidates(weights, photo()))


@needs_opencv_4
@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1"])
def test_real_weights_agree_with_opencv(on_device, name):
    assert_agrees_with_opencv(shared(f"models/darknet/{name}.weights"), on_device)


@needs_opencv_4
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.extended
def test_a_published_cfg_agrees_with_opencv(on_device, tmp_path, name, warned):
    text = shared(f"models/darknet/cfg-only/{name}.cfg").read_text()
    assert_agrees_with_opencv(darknet.write_seeded(tmp_path, text, photo()), on_device)
    assert warned() == []


@needs_opencv_4
@pytest.mark.parametrize("name", SMALL)
def test_a_feature_agrees_with_opencv(on_device, tmp_path, name):
    header = OLD_HEADER if name == "reorg" else NEW_HEADER
    weights = darknet.write_seeded(tmp_path, SMALL[name], photo(), header)
    assert_agrees_with_opencv(weights, on_device)
    model = load(weights)
    runner = prepare("emulated", model)
    assert runner.cpu_subgraph is None
    assert_agrees(runner, model, noise(96, 64), DetectionParams(score_thresh=0.1, nms_thresh=0.45, max_detections=20))


@pytest.mark.parametrize(
    ("lines", "power"),
    [("", 0), ("beta_nms=0.9", 0), ("nms_kind=greedynms\nbeta_nms=0.9", 0.6), ("nms_kind=diounms\nbeta_nms=0.9", 0.9)],
)
def test_the_last_head_chooses_the_kind_of_nms(tmp_path, lines, power):
    assert load(write(tmp_path, CFG + lines)).nms_rules.distance_power == power


@pytest.mark.parametrize("name", ["m_best", "m_4000", "m_final"])
def test_weights_from_training_find_their_cfg(tmp_path, name):
    write(tmp_path)
    weights = (tmp_path / "m.weights").rename(tmp_path / f"{name}.weights")
    assert resolve_model(str(weights)).config == str(tmp_path / "m.cfg")


def outputs(path):
    """Return the boxes and the scores of a model of CFG's size, before NMS."""
    return open_session(load(path).graph).run({PIXELS: noise(32, 16).pixels[None]})


@needs_opencv_4
def test_every_plain_layer_agrees_with_opencv(tmp_path):
    boxes, scores = outputs(write(tmp_path))
    (tmp_path / "all.cfg").write_text(CFG.replace("num=3\n", "num=3\nthresh=0.00001\n"))
    net = cv2.dnn.readNetFromDarknet(str(tmp_path / "all.cfg"), str(tmp_path / "m.weights"))
    net.setInput(cv2.dnn.blobFromImage(noise(32, 16).pixels, 1 / 255))
    rows = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
    expected = corners_of(rows[:, :2], rows[:, 2:4]) * [32, 16, 32, 16]
    np.testing.assert_allclose(boxes, expected, atol=1e-3)
    np.testing.assert_allclose(scores, rows[:, 5:], atol=1e-5)


def test_spelling_and_the_old_header_change_nothing(tmp_path):
    expected = outputs(write(tmp_path))
    untidy = "\ufeff# mine\r\n" + CFG.replace("=", " = ").replace("\n", " # note\r\n\r\n")
    write(tmp_path, untidy, OLD_HEADER)
    for found, wanted in zip(outputs(str(tmp_path / "m.cfg")), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("surplus", [-1, 1, -400])
def test_weights_of_the_wrong_length_are_refused(tmp_path, surplus):
    with pytest.raises(InputError, match=rf"has {2788 + 4 * surplus} bytes, but m\.cfg needs 2788"):
        outputs(write(tmp_path, surplus=surplus))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[dropout]", "[lstm]", r"line 18: \[lstm\] is not supported"),
        ("activation=leaky", "activation=selu", "line 11: activation selu is not supported"),
        ("groups=8", "groups=8\nantialiasing=1", r"line 15: antialiasing=1 in \[convolutional\] is not supported"),
        ("stride=2\npad", "stride=two\npad", "line 9: stride must be numbers"),
        ("from=-3", "from=7", "line 21: from must name layers before this one"),
        ("classes=2", "classes=3", "classes=3 needs filters=16 in the layer before, not 14"),
        ("width=32", "width=34", "must be multiples of 32"),
        ("channels=3", "channels=4", "line 4: channels must be 1 for grey or 3"),
        ("width=32", "width=99999", "line 2: width must be a whole number from 1 to 4096"),
        ("[upsample]\nstride=2", "[upsample]\nstride=9000", "line 41: its output .* is above the limit"),
        ("scale_x_y=1.2", "nms_kind=cornersnms", "line 38: nms_kind=cornersnms is not supported"),
        ("layers=-3", "layers=-3\ngroups=2\ngroup_id=2", "line 42: group_id must be a whole number from 0 to 1"),
        ("channels=3", "channels 3", r"line 4: expected \[section\] or key=value"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        outputs(write(tmp_path, CFG.replace(old, new, 1)))
