"""Each format beside the tool that made it, on the same weights. `scripts/test --peers` installs those tools."""

import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model
from support.oracle import assert_same, clipped, rows_of
from support.seeding import photo

pytestmark = pytest.mark.timeout(1200)
EVERY_CLASS = {"multi_label": True}
# The head that must be recognised, the node at which the CPU takes over from the GPU, and the tool's own settings.
EXPORTS = {
    **dict.fromkeys(
        ("yolov5u", "yolov8", "yolov8-dynamic", "yolov9", "yolo11", "yolov10", "yolo26"), ("yolov8", None, {})
    ),
    **dict.fromkeys(("yolov10-end2end", "yolo26-end2end", "yolo26-end2end-4"), ("finished", None, EVERY_CLASS)),
    **dict.fromkeys(("yolov8-nms", "yolo11-nms", "yolo26-nms"), ("finished", "ArgMax", {})),
    **dict.fromkeys(("yolov8-rect", "yolo11-rect"), ("yolov8", None, {"match_aspect": True})),
    "yolo26-end2end-rect": ("finished", None, {**EVERY_CLASS, "match_aspect": True}),
    "rtdetr": ("finished", "TopK", EVERY_CLASS),
    **dict.fromkeys(("ssd300", "ssdlite-camera", "ssdlite-dynamic"), ("torchvision", "Greater", EVERY_CLASS)),
    **dict.fromkeys(("faster-rcnn", "faster-rcnn-dynamic"), ("torchvision", "TopK", EVERY_CLASS)),
    **dict.fromkeys(("detr", "detr-dynamic", "detr-published"), ("detr", None, {})),
    "rt-detr": ("rt_detr", "TopK", EVERY_CLASS),
}


@pytest.fixture(scope="session")
def made_by(tmp_path_factory):
    """A function that gives a case's model file, and each photo with the tool's own detections."""
    if not any(os.environ.get(f"JSK_DL_TEST_{name}") for name in ("TORCH", "CHAINER", "EXPORTS")):
        pytest.skip("needs the tools that make each format: run scripts/test --peers")
    photos = [cv2.resize(photo(name), (640, 480)) for name in ("dog", "person")]
    root = Path(os.environ.get("JSK_DL_TEST_EXPORTS") or tmp_path_factory.mktemp("peers"))

    def make(tool, case):
        python = os.environ.get(f"JSK_DL_TEST_{tool.upper()}")
        folder = root / tool / case
        if not (folder / "rows.npz").exists():
            if not python:
                pytest.skip(f"needs JSK_DL_TEST_{tool.upper()}, a Python with that tool")
            folder.mkdir(parents=True, exist_ok=True)
            paths = [str(folder / f"{index}.png") for index in range(len(photos))]
            assert all(map(cv2.imwrite, paths, photos))
            script = Path(__file__).with_name("tools") / f"with_{tool}.py"
            subprocess.run([python, "-I", script, case, folder, *paths], check=True, stdout=subprocess.DEVNULL)
        with np.load(folder / "rows.npz") as rows:
            pairs = [(pixels, clipped(each, pixels)) for pixels, each in zip(photos, rows.values(), strict=True)]
        return folder / ("model.npz" if tool == "chainer" else "model.onnx"), pairs

    return make


def assert_finds_the_same(model, pairs, **settings):
    with Detector(model, precision="fp32", score_thresh=0.2, max_detections=1000, **settings) as detector:
        found = [rows_of(detector.detect(pixels)) for pixels, _ in pairs]
    # Each photo's classes are kept apart from the other's.
    both = ([rows + np.eye(6)[5] * 1000 * n for n, rows in enumerate(side)] for side in (found, [p[1] for p in pairs]))
    assert_same(*map(np.vstack, both))


@pytest.mark.parametrize("case", ["ssd300", "ssd512"])
def test_chainercv(made_by, on_device, case):
    assert_finds_the_same(*made_by("chainer", case), **EVERY_CLASS, **on_device)


@pytest.mark.parametrize("case", EXPORTS)
def test_export(made_by, on_device, case):
    assert_finds_the_same(*made_by("torch", case), **EXPORTS[case][2], **on_device)


@pytest.mark.parametrize("case", EXPORTS)
def test_its_head_is_recognised_and_its_convolutions_are_planned_for_the_gpu(made_by, case):
    model = import_model(resolve_model(str(made_by("torch", case)[0])))
    tail = compile_model(model, "fp16").tail
    assert (model.provenance.head, tail and tail.cause) == EXPORTS[case][:2]
    assert tail is None or tail.convolutions == 0


@pytest.mark.parametrize(
    "case",
    ["yolov8", "yolo26-end2end", "yolo26-end2end-4", "yolo11-nms", "rtdetr", "yolo11-pose", "yolo11-seg", "yolo11-obb"],
)
def test_without_its_metadata_an_export_is_settled_by_its_structure_or_refused(made_by, tmp_path, case):
    path, pairs = made_by("torch", case)
    proto = onnx.load(path)
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "m.onnx")
    (tmp_path / "m.yaml").write_text("weights: m.onnx\n" + "input: {size: 640}" * case.endswith("-4"))
    if case in EXPORTS:
        assert_finds_the_same(tmp_path / "m.yaml", pairs, device="cpu", **EXPORTS[case][2])
    else:
        with pytest.raises(InputError, match="set `head` in a descriptor"):
            import_model(resolve_model(str(tmp_path / "m.yaml")))


@pytest.mark.parametrize("case", ["yolov8-nms", "rtdetr", "rt-detr", "detr"])
def test_an_export_that_works_at_one_size_only_is_refused_with_match_aspect(made_by, case):
    with pytest.raises(InputError, match=r"match_aspect needs a fully convolutional model, but its \w+ node"):
        Detector(made_by("torch", case)[0], device="cpu", match_aspect=True)


@pytest.mark.parametrize("case", ["yolo11-pose", "yolo11-seg"])
def test_a_pose_or_segmentation_export_gives_its_boxes_when_asked(made_by, tmp_path, case):
    path, pairs = made_by("torch", case)
    (tmp_path / "m.yaml").write_text(f"weights: {path}\nhead: yolov8")
    assert_finds_the_same(tmp_path / "m.yaml", pairs, device="cpu")
