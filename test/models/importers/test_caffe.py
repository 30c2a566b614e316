"""Caffe's models, against OpenCV's reader of the same files."""

import re

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, InputError
from support import caffe_files as caffe
from support.caffe_files import SMALL, field
from support.exports import load
from support.machine import shared
from support.networks import assert_agrees, noise, prepare
from support.oracle import assert_same, rows_of
from support.seeding import needs_opencv_4, photo

#: The settings with which `Detector` selects boxes as Caffe does.
AS_CAFFE = {"precision": "fp32", "multi_label": True, "score_thresh": 0.2, "max_detections": 1000}


def write(folder, text=SMALL, content=None):
    """Write a prototxt, and this caffemodel or else seeded weights for SMALL. Return the caffemodel's path."""
    (folder / "m.prototxt").write_text(text)
    (folder / "m.caffemodel").write_bytes(content or caffe.caffemodel(caffe.seeded_blobs(SMALL)))
    return str(folder / "m.caffemodel")


def test_yuface_finds_its_three_faces_and_says_what_it_assumes(on_device, warned):
    faces = [
        [308.8, 124.1, 334.0, 162.5, 0.993],
        [195.6, 119.6, 226.8, 164.2, 0.986],
        [246.2, 116.9, 274.8, 164.4, 0.914],
    ]
    with Detector(shared("models/caffe/yuface-v1.caffemodel"), precision="fp32", **on_device) as detector:
        assert_same(rows_of(detector.detect(photo("faces"))), np.pad(faces, ((0, 0), (0, 1))), least=0.5)
        assert detector.nms_thresh == 0.15
    (warning,) = warned()
    assert "bgr with mean [104, 117, 123] and std [1, 1, 1] is assumed" in warning


@needs_opencv_4
def test_yuface_agrees_with_opencv(on_device, tmp_path, warned):
    weights = shared("models/caffe/yuface-v1.caffemodel")
    (tmp_path / "m.yaml").write_text(f"weights: {weights}\ninput: {{mean: [104, 117, 123]}}")
    with Detector(tmp_path / "m.yaml", **AS_CAFFE, **on_device) as detector:
        assert_same(rows_of(detector.detect(photo("faces"))), caffe.opencv_detections(weights, photo("faces")))
    assert warned() == []


@needs_opencv_4
@pytest.mark.parametrize("name", ["small", "grey", "crowded", "mobilenet"])
def test_a_seeded_network_agrees_with_opencv(on_device, tmp_path, name):
    text = SMALL
    if name == "grey":
        text = SMALL.replace("dim: 3", "dim: 1", 1)
    elif name == "crowded":
        text = SMALL.replace("top_k: 400", "top_k: 4").replace("keep_top_k: 200", "keep_top_k: 6")
    elif name == "mobilenet":
        text = shared("models/caffe/prototxt-only/mobilenet_ssd.prototxt").read_text()
    weights, _ = caffe.write_seeded(tmp_path, text, photo(), caffe.MOBILENET_PIXELS)
    with Detector(weights, **AS_CAFFE, **on_device) as detector:
        found = rows_of(detector.detect(photo()))
    assert_same(found, caffe.opencv_detections(weights, photo(), caffe.MOBILENET_PIXELS))


@needs_opencv_4
@pytest.mark.parametrize("side", [300, pytest.param(512, marks=pytest.mark.slow)])
@pytest.mark.extended
def test_vgg_ssd_agrees_with_opencv_as_a_caffemodel_and_as_a_chainer_snapshot(on_device, tmp_path, side):
    # The two tools resize differently, so the frame has the network's size.
    frame = cv2.resize(photo(), (side, side))
    weights, blobs = caffe.write_seeded(tmp_path, caffe.vgg_ssd(side), frame)
    expected = caffe.opencv_detections(weights, frame)
    for model in (weights, caffe.write_as_chainer(tmp_path / "model_snapshot.npz", blobs)):
        with Detector(model, **{**AS_CAFFE, "max_detections": 200}, **on_device) as detector:
            assert_same(rows_of(detector.detect(frame)), expected)


def test_every_layer_runs_on_the_gpus_kernels(tmp_path):
    model = load(write(tmp_path))
    runner = prepare("emulated", model)
    assert runner.cpu_subgraph is None
    assert_agrees(runner, model, noise(70, 50))


def test_other_spellings_and_older_weights_change_nothing(tmp_path):
    expected = load(write(tmp_path))
    shape = "input_dim: 1 input_dim: 3 input_dim: 45; input_dim: 62"
    text = re.sub(r'layer \{ name: "data".*', f"input: 'data' # the frame\n{shape}", SMALL)
    text = text.replace("order: 0 order: 2 order: 3 order: 1", "order: [0, 2, 3]").replace("_param {", "_param: {")
    text += caffe.layer("MultiBoxLoss", "loss", "absent", "include { phase: TRAIN }")

    def old_layer(name, blobs):
        as_doubles = (field(8, np.float32(blob).astype("<f8").tobytes()) for blob in blobs)
        return field(4, name.encode()) + b"".join(field(6, blob) for blob in as_doubles)

    content = b"".join(field(2, old_layer(*each)) for each in caffe.seeded_blobs(SMALL).items())
    write(tmp_path, "\ufeff" + text.replace("\n", "\r\n"), content)
    assert load(tmp_path / "m.prototxt") == expected


def test_layers_are_found_by_the_bytes_of_their_names(tmp_path):
    expected = load(write(tmp_path))
    blobs = caffe.seeded_blobs(SMALL)
    blobs["猫"] = blobs.pop("wide")
    latin_1_training_layer = field(100, field(1, b"donn\xe9es"))
    text = SMALL.replace('name: "wide"', r'name: "\347\214\253"')
    assert load(write(tmp_path, text, latin_1_training_layer + caffe.caffemodel(blobs))) == expected


def test_a_snapshot_finds_the_deploy_prototxt(tmp_path):
    write(tmp_path)
    (tmp_path / "m.prototxt").rename(tmp_path / "deploy.prototxt")
    assert load((tmp_path / "m.caffemodel").rename(tmp_path / "ssd_iter_120000.caffemodel")).class_count == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Dropout"', '"LRN"', "the layer type LRN is not supported"),
        ("negative_slope: 0.1", "negative_slope: 0.1 threshold: 6", "threshold is not supported here"),
        ("num_output: 8", "num_output: 9", "does not fit the layer 'stem': it holds a blob of shape [8, 3, 3, 3]"),
        ('name: "stem"', 'name: "other"', "it holds 0 blobs for it, not 1"),
        ("num_output: 8", "num_output: eight", "num_output must be a number"),
        ("pool: AVE", "pool: STOCHASTIC", "pool must be MAX or AVE"),
        ('bottom: "loc"', 'bottom: "lock"', "no earlier layer has the top 'lock'"),
        ("num_classes: 3", "num_classes: 21", "num_classes: 21 do not fit its bottoms"),
        ("CENTER_SIZE", "CORNER", "only code_type: CENTER_SIZE"),
        ("share_location: true", "share_location: false", "only share_location: true"),
        ("top_k: 400", "top_k: 400 eta: 0.9", "eta must be a number from 1 to 1"),
        ("dim: -1", "dim: 7", "cannot become [1, 7, 3]"),
        ("axis: 2 }", "axis 2 }", "expected : or { after axis, but found '2'"),
        ("pool: AVE", "a {" * 40 + "}" * 40, "nested more than 32 deep"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_line(tmp_path, old, new, message):
    line = SMALL[: SMALL.index(old)].count("\n") + 1
    with pytest.raises(InputError, match=rf"m\.prototxt line {line}: .*{re.escape(message)}"):
        load(write(tmp_path, SMALL.replace(old, new, 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL[:-9], "the file may be cut off"),
        (SMALL.replace('"Input"', '"AnnotatedData"'), "use the deploy prototxt"),
        (SMALL[: SMALL.index('layer { name: "detection_out"')], "must have one DetectionOutput"),
        (SMALL.replace("layer {", "layers {"), "upgrade_net_proto_text"),
    ],
    ids=range(4),
)
def test_the_wrong_prototxt_gets_the_next_step(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, text))


def test_a_cut_off_caffemodel_is_named(tmp_path):
    with pytest.raises(InputError, match=r"m\.caffemodel: it is cut off"):
        load(write(tmp_path, content=caffe.caffemodel(caffe.seeded_blobs(SMALL))[:-4]))
