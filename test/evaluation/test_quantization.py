"""`jsk-dl quantize`."""

import onnx
import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.evaluation.quantization import FrameSample
from support import bags
from support.machine import shared
from support.scoring import command, refusal, result_of
from support.spotter import scene


@pytest.fixture
def bag(tmp_path):
    return bags.mcap_file(tmp_path / "run", bags.frames(range(20)))


def test_the_model_has_integer_weights_and_keeps_its_names_and_boxes(bag, model, tmp_path):
    output = tmp_path / "int8.onnx"
    result = result_of("quantize", bag, *model[:2], "--label-names", "a,b,c", "--frames", 3, "-o", output)
    assert result["frames"] == {"calibration": 3, "trial": 3}
    assert result["boxes"] == {"original": 3, "quantized": 3, "common": 3}
    assert result["mean_iou"] == 1 and result["mean_score_change"] < 0.01 and result["speedup"] > 0
    weights = [tensor for tensor in onnx.load(output).graph.initializer if tensor.dims == [3, 3, 8, 8]]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.INT8]
    with Detector(output, device="cpu") as detector:
        found = detector.detect(scene(("red", 80, 120)))
    assert (found.labels, found.boxes.tolist()) == (["a"], [[80, 120, 120, 160]])
    assert "is quantised already" in refusal("quantize", bag, "--model", output, "-o", tmp_path / "again.onnx")
    assert "exists; remove it" in refusal("quantize", bag, *model[:2], "-o", output)


def test_it_reports_agreement_with_the_original_and_no_score_against_pre_labels(bag, model, tmp_path):
    command("extract", bag, "-o", tmp_path / "frames", "--every", 4, *model)
    printed = command("quantize", tmp_path / "frames", *model[:2], "--frames", 2, "-o", tmp_path / "int8.onnx").out
    assert "agreement above score 0.25: 2 of 2 boxes" in printed and "AP" not in printed and "accura" not in printed


def test_the_trial_has_other_frames_and_both_span_the_recording(bag):
    sample = FrameSample(find_recordings([str(bag)]), topic=None, frames_per_split=3)
    pictures = [bags.picture(number).tobytes() for number in range(20)]

    def numbers_in(split):
        return [pictures.index(frame.pixels.tobytes()) for frame in sample.frames(split)]

    assert numbers_in("calibration") == [0, 8, 15]
    assert numbers_in("trial") == [4, 11, 19]


def test_frames_that_prove_nothing_are_named(model, tmp_path):
    def arguments_for(name, *contents):
        messages = [bags.compressed(content, bags.stamp(number)) for number, content in enumerate(contents)]
        records = [(bags.CAMERA, bags.stamp(number), message) for number, message in enumerate(messages)]
        return "quantize", bags.mcap_file(tmp_path / name, records), *model[:2], "-o", tmp_path / f"{name}.onnx"

    assert "but there is 1" in refusal(*arguments_for("one", scene()))
    assert "none of the 1 frames for the calibration can be read" in refusal(*arguments_for("broken", b"no", scene()))
    assert not list(tmp_path.glob("*.onnx"))
    assert "the original finds nothing in these frames" in command(*arguments_for("empty", scene(), scene())).log


@pytest.mark.parametrize(
    ("name", "op_type", "stays"),
    [("onnx/ssdlite_pedestrian.onnx", "Loop", True), ("darknet/yolo-fastest-1.1.weights", "BatchNormalization", False)],
)
@pytest.mark.extended
def test_a_loop_survives_and_darknets_batch_norm_does_not(name, op_type, stays, model, tmp_path):
    output = tmp_path / "int8.onnx"
    result = result_of("quantize", shared("data/photos"), "--model", shared(f"models/{name}"), "-o", output)
    op_types = {node.op_type for node in onnx.load(output).graph.node}
    assert result["boxes"]["common"] and (op_type in op_types) == stays


@pytest.mark.slow
def test_yolov8n_loses_little_on_other_images(tmp_path):
    coco = shared("data/coco_val")
    output = tmp_path / "int8.onnx"
    command("quantize", shared("data/voc100"), "--model", shared("models/onnx/yolov8n.onnx"), "-o", output)
    result = result_of(
        "eval", coco, "--labels", coco / "instances.json", "--model", output, "--device", "cpu", "--match-aspect"
    )
    print(f"measured: AP {result['metrics']['AP']:.4f}")
    assert result["metrics"]["AP"] >= 0.383 - 0.02 and result["protocol"]["match_aspect"] is True
