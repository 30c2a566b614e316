"""`jsk-dl inspect`: what it shows, and the descriptors and ONNX files that it writes."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.cli.main import main
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.model import NmsRules
from support import caffe_files, darknet_files, oracle
from support.exports import load, queries, saved, self_contained, with_output_changed, yolo
from support.machine import ROOT, jsk_dl, shared
from support.networks import noise


def test_each_value_comes_with_its_origin(tmp_path):
    # An NMS that changes its scores is none that the engines can run in its place.
    proto = with_output_changed(yolo("nms", 2), lambda builder, rows: builder.op("Pow", rows, [1.0, 1, 1, 1, 2, 1]))
    onnx.helper.set_model_props(proto, {"names": "['猫', 'dog']"})
    model = saved(proto, tmp_path, "input: {channels: bgr}")
    result = jsk_dl("inspect", "--model", model, "--json", tmp_path / "r.json")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {
        "head file finished",
        "input.size file 416, 256",
        "input.channels descriptor bgr",
        "input.resize assumption letterbox",
        "label_names file 猫, dog",
    } <= set(lines)
    assert "nodes, starting at a NonMaxSuppression, run on the CPU" in lines[-1]
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["head"], report["input"]["size"], report["label_names"]) == ("finished", [416, 256], ["猫", "dog"])
    assert (report["origins"]["input.std"], report["cpu_part"]["convolutions"]) == ("assumption", 0)


def write_caffe_model(folder):
    (folder / "m.prototxt").write_text(caffe_files.SMALL)
    (folder / "m.caffemodel").write_bytes(caffe_files.caffemodel(caffe_files.seeded_blobs(caffe_files.SMALL)))
    return folder / "m.caffemodel"


MODELS = {
    "darknet": lambda folder: darknet_files.write(folder, darknet_files.CFG + "nms_kind=diounms"),
    "caffe": write_caffe_model,
    "topk": lambda folder: saved(yolo("topk", 2), folder),
    "follows the frame": lambda folder: saved(
        queries(dynamic=True), folder, "input: {size: [99, 60], resize: short_side}"
    ),
    "torchvision": lambda folder: saved(self_contained(0.1), folder),
    "tensorflow": lambda _: shared("models/onnx/ssdlite_pedestrian.onnx"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_written_descriptor_and_the_export_are_the_same_model(tmp_path, name):
    path = MODELS[name](tmp_path)
    original = load(path)
    names = ["no", "big: 猫", "007"][: original.class_count]
    params = DetectionParams(score_thresh=0.001, nms_thresh=original.nms_thresh, max_detections=50)
    (tmp_path / "names.txt").write_text("\n".join(names))
    flags = {"--label-names": "names.txt", "--write-descriptor": "new.yaml", "--export-onnx": "new.onnx"}
    assert main(["inspect", str(path), *(f"{flag}={tmp_path / file}" for flag, file in flags.items())]) == 0
    moved = tmp_path.rename(tmp_path.with_name(f"moved {name}"))
    onnx.checker.check_model(moved / "new.onnx", full_check=True)
    described = load(moved / "new.yaml")
    exported = load(moved / "new.onnx")
    assert resolve_model(str(moved / "new.yaml")).label_names == exported.names == names
    expected = CpuRunner(original, 1).run(noise(90, 70), params)
    for model in (described, exported):
        may_differ = {"graph": original.graph, "provenance": original.provenance, "names": original.names}
        assert replace(model, **may_differ) == original and len(expected)
        np.testing.assert_array_equal(CpuRunner(model, 1).run(noise(90, 70), params), expected)
    assert (compile_model(exported, "fp32").cpu_subgraph is None) == (name != "torchvision")


def test_the_export_runs_on_plain_onnx_runtime(tmp_path):
    assert main(["inspect", darknet_files.write(tmp_path), "--export-onnx", str(tmp_path / "new.onnx")]) == 0
    pixels = {"jsk_dl/pixels": noise(32, 16).pixels[None]}
    boxes, scores = oracle.session(tmp_path / "new.onnx").run(["jsk_dl/boxes", "jsk_dl/scores"], pixels)
    assert (boxes.shape, scores.shape) == ((320, 4), (320, 2))


def test_version_1_of_the_export_stays_readable_and_a_later_one_is_refused(tmp_path):
    proto = load(darknet_files.write(tmp_path)).graph
    metadata = """{"format_version": 1, "input": {"size": [32, 16], "channels": "bgr", "resize": "letterbox", "pad": 9},
        "nms_thresh": 0.4, "box_limit": 7, "distance_power": 0.6, "class_limit": 5}"""
    onnx.helper.set_model_props(proto, {"jsk_dl": metadata, "names": "{0: 'a', 1: 'b'}"})
    model = load(saved(proto, tmp_path))
    assert model.canvas == Canvas((32, 16), "bgr", "letterbox", 9)
    assert model.nms_rules == NmsRules(0.6, 5)
    assert (model.nms_thresh, model.box_limit, model.names) == (0.4, 7, ["a", "b"])
    onnx.helper.set_model_props(proto, {"jsk_dl": metadata.replace('version": 1', 'version": 2')})
    with pytest.raises(InputError, match="format version 2; a newer release wrote it"):
        load(saved(proto, tmp_path))


def test_no_file_is_overwritten_and_a_bad_model_is_named(spotter):
    before = spotter.read_bytes()
    for arguments, message in [
        (["--export-onnx", spotter, spotter], "exists; remove it"),
        ([ROOT / "LICENSE"], "not supported"),
    ]:
        result = jsk_dl("inspect", *arguments)
        assert result.returncode == 2 and message in result.stderr
    assert spotter.read_bytes() == before
