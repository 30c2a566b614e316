"""Detector, Detections and the errors, as released."""

import inspect
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from compatibility.released import NAMES, frame, stored

import jsk_dl_perception
from jsk_dl_perception import Detections, Detector, DetectorError, InputError

KEYWORDS = {
    "label_names": None,
    "device": "cuda",
    "cpu_fallback": True,
    "precision": "auto",
    "use_cudnn": True,
    "cpu_threads": None,
    "multi_label": False,
    "score_thresh": 0.25,
    "nms_thresh": None,
    "max_detections": 100,
    "classes": None,
    "match_aspect": False,
}
LABELS = ["red", "red", "green", "red", "blue"]
REQUIRED = inspect.Parameter.empty


@pytest.fixture(scope="module", autouse=True)
def worker(workspace):
    """Hold a detector open, so that each test need not start a worker."""
    with patch.dict(os.environ, workspace.environment):
        detector = Detector(workspace.folder / "model.onnx", device="cpu")
    with detector:
        yield


@pytest.fixture
def model(workspace, monkeypatch):
    for name in ("JSK_DL_RUNTIME_DIR", "JSK_DL_CACHE_DIR", "PYTHONPATH"):
        monkeypatch.setenv(name, workspace.environment[name])
    return workspace.folder / "model.onnx"


@pytest.fixture
def detector(model):
    with Detector(model, device="cpu") as detector:
        yield detector


def test_exported_names():
    assert {"Detections", "Detector", "DetectorError", "InputError"} <= set(jsk_dl_perception.__all__)


def test_error_classes():
    assert issubclass(DetectorError, Exception)
    assert not issubclass(DetectorError, ValueError)
    assert issubclass(InputError, DetectorError)
    assert issubclass(InputError, ValueError)
    assert str(InputError("the cause")) == "the cause"


@pytest.mark.parametrize(
    ("function", "positional"),
    [
        (Detector, {"model": "yolox-nano"}),
        (Detector.detect, {"self": REQUIRED, "pixels": REQUIRED, "encoding": "bgr8"}),
        (Detector.detect_many, {"self": REQUIRED, "frames": REQUIRED, "encoding": "bgr8"}),
        (Detector.close, {"self": REQUIRED}),
        (Detections, dict.fromkeys(("boxes", "scores", "class_ids", "labels"), REQUIRED)),
    ],
)
def test_positional_arguments(function, positional):
    parameters = list(inspect.signature(function).parameters.values())
    released = parameters[: len(positional)]
    assert [(each.name, each.default) for each in released] == list(positional.items())
    assert {each.kind for each in released} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    for added in parameters[len(positional) :]:
        assert added.default is not REQUIRED or added.kind is added.VAR_KEYWORD


def test_keyword_arguments():
    parameters = inspect.signature(Detector).parameters
    assert {name: parameters[name].default for name in KEYWORDS} == KEYWORDS
    assert {parameters[name].kind for name in KEYWORDS} == {inspect.Parameter.KEYWORD_ONLY}


def test_detections_are_built_by_position_or_keyword():
    fields = {
        "boxes": np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.float32),
        "scores": np.array([0.75, 0.5], np.float32),
        "class_ids": np.array([2, 0], np.int32),
        "labels": ["blue", "red"],
    }
    for found in (Detections(*fields.values()), Detections(**fields)):
        assert len(found) == 2
        assert found.labels == ["blue", "red"]
        for name in ("boxes", "scores", "class_ids"):
            np.testing.assert_array_equal(getattr(found, name), fields[name], strict=True)


def test_detect_gives_the_released_values(detector):
    found = detector.detect(frame())
    released = stored("outputs/detect.json")["frames"][0]["detections"]
    assert isinstance(found, Detections)
    assert found.labels == LABELS
    assert found.class_ids.tolist() == [0, 0, 1, 0, 2]
    np.testing.assert_allclose(found.boxes, [each["box"] for each in released], atol=0.011)
    np.testing.assert_allclose(found.scores, [each["score"] for each in released], atol=1e-4)


@pytest.mark.parametrize(("pixels", "count"), [(frame(), 5), (frame() * 0, 0)], ids=["objects", "empty"])
def test_fields_have_their_types_and_shapes(detector, pixels, count):
    found = detector.detect(pixels)
    assert len(found) == count
    assert bool(found) is bool(count)
    assert (found.boxes.dtype, found.boxes.shape) == (np.float32, (count, 4))
    assert (found.scores.dtype, found.scores.shape) == (np.float32, (count,))
    assert (found.class_ids.dtype, found.class_ids.shape) == (np.int32, (count,))
    assert [type(label) for label in found.labels] == [str] * count
    assert type(found.labels) is list


def test_attributes(detector):
    assert detector.label_names == NAMES
    assert (detector.device, detector.precision, detector.rung) == ("cpu", "fp32", "cpu")
    assert isinstance(detector.rung_reason, str) and detector.rung_reason
    assert detector.stepped_down is False
    assert detector.fallback_reason is None
    assert detector.worker_faults == 0


@pytest.mark.parametrize(
    ("name", "default", "value", "labels"),
    [
        ("score_thresh", 0.25, 0.8, ["red", "red", "green"]),
        ("nms_thresh", 0.7, 0.05, ["red", "green", "red", "blue"]),
        ("max_detections", 100, 2, ["red", "red"]),
        ("classes", None, ["green", "blue"], ["green", "blue"]),
    ],
)
def test_live_settings(model, name, default, value, labels):
    with Detector(model, device="cpu", **{name: value}) as detector:
        assert getattr(detector, name) == value
        assert detector.detect(frame()).labels == labels
        setattr(detector, name, None)
        assert getattr(detector, name) == default
        assert detector.detect(frame()).labels == LABELS
        setattr(detector, name, value)
        assert getattr(detector, name) == value
        assert detector.detect(frame()).labels == labels


@pytest.mark.parametrize("classes", [[1, 2], "green,blue", "[green, blue]", ("green", 2)])
def test_forms_of_a_class_list(detector, classes):
    detector.classes = classes
    assert detector.detect(frame()).labels == ["green", "blue"]


@pytest.mark.parametrize(
    ("name", "value"), [("score_thresh", 1.1), ("nms_thresh", -1), ("max_detections", 0), ("classes", ["pink"])]
)
def test_a_refused_assignment_changes_nothing(detector, name, value):
    before = getattr(detector, name)
    with pytest.raises(InputError):
        setattr(detector, name, value)
    assert getattr(detector, name) == before
    assert detector.detect(frame()).labels == LABELS


def test_none_is_the_default_of_every_keyword(model):
    with Detector(model=str(model), **dict.fromkeys(KEYWORDS) | {"device": "cpu"}) as detector:
        assert detector.detect(frame()).labels == LABELS


def test_label_names_and_multi_label(model):
    with Detector(model, device="cpu", label_names=["r", "g", "b"], multi_label=True) as detector:
        assert detector.label_names == ("r", "g", "b")
        assert detector.detect(frame()).labels == ["r", "r", "g", "r", "g", "b"]


def test_colour_encodings(detector):
    bgr = frame()
    rgb = bgr[..., ::-1]
    alpha = np.full((96, 128, 1), 255, np.uint8)
    frames = {"bgr8": bgr, "8UC3": bgr, "rgb8": rgb}
    frames |= {"bgra8": np.dstack([bgr, alpha]), "8UC4": np.dstack([bgr, alpha]), "rgba8": np.dstack([rgb, alpha])}
    frames |= {name.replace("8", "16"): frames[name] * np.uint16(257) for name in ("bgr8", "rgb8", "bgra8", "rgba8")}
    for encoding, pixels in frames.items():
        assert detector.detect(pixels=pixels, encoding=encoding).labels == LABELS, encoding


def test_other_encodings_are_accepted(detector):
    bayer = [f"bayer_{order}" for order in ("rggb", "bggr", "gbrg", "grbg")]
    frames = {f"{name}{bits}": np.zeros((96, 128), f"uint{bits}") for name in ("mono", *bayer) for bits in (8, 16)}
    frames["8UC1"] = frames["mono8"]
    frames |= dict.fromkeys(("yuv422", "uyvy", "yuv422_yuy2", "yuyv"), np.full((96, 128, 2), 128, np.uint8))
    frames |= dict.fromkeys(("nv12", "nv21"), np.full((144, 128), 128, np.uint8))
    for encoding, pixels in frames.items():
        assert len(detector.detect(pixels, encoding)) == 0, encoding


@pytest.mark.parametrize(("dtype", "encoding"), [("u2", "16UC1"), ("f4", "32FC1"), ("u1", "bgr8"), ("u1", "unknown")])
def test_a_bad_frame_is_an_input_error(detector, dtype, encoding):
    with pytest.raises(InputError):
        detector.detect(np.zeros((96, 128), dtype), encoding)


def test_detect_many_gives_the_results_before_a_bad_frame(detector):
    results = detector.detect_many(iter([frame()[..., ::-1], frame() * 0, np.zeros(3)]), "rgb8")
    assert next(results).labels == LABELS
    assert next(results).labels == []
    with pytest.raises(InputError):
        next(results)


def test_a_closed_detector_raises(model):
    detector = Detector(model, device="cpu")
    with detector as entered:
        assert entered is detector
    with pytest.raises(DetectorError):
        detector.detect(frame())
    detector.close()


@pytest.mark.parametrize(
    "settings",
    [{"model": "missing.onnx"}, {"device": "tpu"}, {"precision": "int4"}, {"cpu_threads": 0}, {"label_names": "voc"}],
)
def test_a_bad_argument_is_an_input_error(model, settings):
    with pytest.raises(InputError):
        Detector(**{"model": model, "device": "cpu"} | settings)


def test_fallback_to_the_cpu(model, warned):
    with Detector(model, device="cuda:99") as detector:
        assert (detector.device, detector.rung, detector.stepped_down) == ("cpu", "cpu", True)
        assert isinstance(detector.fallback_reason, str) and detector.fallback_reason
        assert warned()
        with pytest.raises(DetectorError) as caught:
            Detector(model, device="cuda:99", cpu_fallback=False)
        assert not isinstance(caught.value, InputError)


def test_the_runtime_folder_holds_the_socket(detector):
    assert any(path.is_socket() for path in Path(os.environ["JSK_DL_RUNTIME_DIR"]).rglob("*"))


def test_the_timeout_scale_is_read(model, monkeypatch):
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "-1")
    with pytest.raises(InputError, match="JSK_DL_TIMEOUT_SCALE"):
        Detector(model, device="cpu")


def test_allocate_frame(detector):
    pixels = detector.allocate_frame(shape=frame().shape)
    assert (type(pixels), pixels.dtype, pixels.shape, pixels.any()) == (np.ndarray, np.uint8, frame().shape, False)
    pixels[:] = frame()
    assert detector.detect(pixels).labels == LABELS
    with pytest.raises(InputError):
        detector.allocate_frame((0, 4, 3))
