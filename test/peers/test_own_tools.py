"""Each format beside the tool that made it, on the same weights. `scripts/test --peers` installs those tools."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from support.exports import load
from support.oracle import CLASS_ID, assert_same, clipped, matched, rows_of

pytestmark = pytest.mark.timeout(1200)
EVERY_CLASS = {"multi_label": True}
MATCH_ASPECT = {"match_aspect": True}


class Expected(NamedTuple):
    head: str
    #: The node at which the CPU takes over from the GPU.
    first_cpu_op: str | None
    #: The arguments with which `Detector` works as the tool does.
    settings: dict


EXPORTS = {
    **dict.fromkeys(
        ("yolov5u", "yolov8", "yolov8-dynamic", "yolov9", "yolo11", "yolov10", "yolo26"), Expected("yolov8", None, {})
    ),
    **dict.fromkeys(("yolov10-end2end", "yolo26-end2end", "yolo26-end2end-4"), Expected("finished", None, EVERY_CLASS)),
    **dict.fromkeys(("yolov8-nms", "yolo11-nms", "yolo26-nms"), Expected("finished", None, {})),
    **dict.fromkeys(("yolov8-rect", "yolo11-rect"), Expected("yolov8", None, MATCH_ASPECT)),
    "yolov8-nms-rect": Expected("finished", None, MATCH_ASPECT),
    "yolo26-end2end-rect": Expected("finished", None, EVERY_CLASS | MATCH_ASPECT),
    "rtdetr": Expected("finished", None, EVERY_CLASS),
    **dict.fromkeys(("ssd300", "ssdlite-camera", "ssdlite-dynamic"), Expected("torchvision", None, EVERY_CLASS)),
    **dict.fromkeys(("faster-rcnn", "faster-rcnn-dynamic"), Expected("torchvision", None, EVERY_CLASS)),
    **dict.fromkeys(("detr", "detr-dynamic", "detr-published"), Expected("detr", None, {})),
    **dict.fromkeys(("rt-detr", "rt-detr-v2-settled"), Expected("rt_detr", None, EVERY_CLASS)),
}


@pytest.fixture(scope="session")
def made_by(run_tool, photos):
    """A function that returns a case's model file, and a pair for each photo: its pixels and the tool's own rows."""

    def make(tool, case):
        result = run_tool(tool, f"with_{tool}.py", case, photos, "rows.npz")
        with np.load(result) as rows:
            pairs = [(pixels, clipped(each, pixels)) for pixels, each in zip(photos, rows.values(), strict=True)]
        return result.with_name("model.npz" if tool == "chainer" else "model.onnx"), pairs

    return make


def join_photos(rows_of_each_photo):
    """Return the rows of all photos in one array, in which each photo has class ids of its own."""
    parts = []
    for index, rows in enumerate(rows_of_each_photo):
        part = rows.astype(np.float64)
        part[:, CLASS_ID] += 1000 * index
        parts.append(part)
    return np.vstack(parts)


def assert_finds_the_same(model, pairs, **settings):
    with Detector(model, precision="fp32", score_thresh=0.2, max_detections=1000, **settings) as detector:
        found = [rows_of(detector.detect(pixels)) for pixels, _ in pairs]
    assert_same(join_photos(found), join_photos(expected for _, expected in pairs))


@pytest.mark.parametrize("case", ["ssd300", "ssd512"])
def test_chainercv(made_by, on_device, case):
    assert_finds_the_same(*made_by("chainer", case), **EVERY_CLASS, **on_device)


@pytest.mark.parametrize("case", EXPORTS)
def test_export(made_by, on_device, case):
    assert_finds_the_same(*made_by("torch", case), **EXPORTS[case].settings, **on_device)


@pytest.mark.parametrize("case", EXPORTS)
def test_its_head_is_recognised_and_its_convolutions_are_planned_for_the_gpu(made_by, case):
    path, _ = made_by("torch", case)
    model = load(path)
    on_cpu = compile_model(model, "fp16").cpu_subgraph
    assert model.provenance.head == EXPORTS[case].head
    assert (on_cpu.first_op_type if on_cpu else None) == EXPORTS[case].first_cpu_op
    assert on_cpu is None or on_cpu.convolution_count == 0


def shares_of_fp32_boxes(model, pairs):
    """Return the shares of FP32's 50 best boxes of each frame that FP16 finds, and that FP32 finds in a noisy copy."""
    frames = [np.ascontiguousarray(pixels[:, ::step]) for pixels, _ in pairs for step in (1, -1)]
    random = np.random.default_rng(0)
    noisy = [np.clip(frame + random.integers(-1, 2, frame.shape), 0, 255).astype(np.uint8) for frame in frames]
    settings = {"cpu_fallback": False, "score_thresh": 0.001, "max_detections": 100, **EVERY_CLASS}
    with Detector(model, precision="fp32", **settings) as fp32, Detector(model, precision="fp16", **settings) as fp16:
        expected = [rows_of(fp32.detect(frame))[:50] for frame in frames]
        found = [[rows_of(each.detect(frame)) for frame in seen] for each, seen in ((fp16, frames), (fp32, noisy))]
    assert [len(rows) for rows in expected] == [50] * len(frames)
    shares = [np.mean(matched(join_photos(expected), join_photos(rows), least_score=0)) for rows in found]
    print(f"FP16 finds {shares[0]:.1%} of FP32's boxes, and FP32 with noise of one grey level {shares[1]:.1%}")
    return shares


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["rtdetr-settled", "rt-detr-v2-settled"])
def test_rt_detr_in_fp16_finds_the_boxes_of_fp32(made_by, case):
    in_fp16, _ = shares_of_fp32_boxes(*made_by("torch", case))
    assert in_fp16 >= 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["rtdetr", "rt-detr"])
def test_fp16_changes_a_chaotic_rt_detr_less_than_noise_of_one_grey_level(made_by, case):
    in_fp16, with_noise = shares_of_fp32_boxes(*made_by("torch", case))
    assert in_fp16 > with_noise


@pytest.mark.parametrize("case", ["yolov8", "yolo26-end2end", "yolo26-end2end-4", "yolo11-nms", "rtdetr"])
def test_without_its_metadata_an_export_is_recognised_by_its_structure(made_by, tmp_path, case):
    path, pairs = made_by("torch", case)
    proto = onnx.load(path)
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "m.onnx")
    # This export takes any size, and only its metadata gave the one that it was trained at.
    size = "input: {size: 640}" if case == "yolo26-end2end-4" else ""
    (tmp_path / "m.yaml").write_text(f"weights: m.onnx\n{size}")
    assert_finds_the_same(tmp_path / "m.yaml", pairs, device="cpu", **EXPORTS[case].settings)


@pytest.mark.parametrize("case", ["rtdetr", "rt-detr", "detr"])
def test_an_export_that_works_at_one_size_only_is_refused_with_match_aspect(made_by, case):
    with pytest.raises(InputError, match=r"match_aspect needs a fully convolutional model, but its \w+ node"):
        Detector(made_by("torch", case)[0], device="cpu", match_aspect=True)
