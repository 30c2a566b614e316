import inspect
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, DetectorError, InputError
from jsk_dl_perception.settings import DETECTOR
from support import spotter as spotters
from support.machine import start_python
from support.spotter import scene


def red_at(column):
    return scene(("red", 40 * column, 0))


def test_result_is_in_source_pixels_and_best_first(spotter, on_device):
    with Detector(spotter, **on_device) as detector:
        dim = scene(("blue", 160, 160), size=(1280, 960))
        dim[dim == 255] = 220
        found = detector.detect(dim + scene(("green", 960, 640), size=(1280, 960)))
        assert detector.device == {"cpu": "cpu", "cuda": "cuda:0"}[on_device["device"]]
    assert (found.labels, found.class_ids.tolist(), len(found)) == (["green", "blue"], [1, 2], 2)
    assert found.boxes.dtype == found.scores.dtype == np.float32
    np.testing.assert_allclose(found.boxes, [[960, 640, 1120, 800], [160, 160, 320, 320]])
    np.testing.assert_allclose(found.scores, [0.924, 0.802], atol=0.003)


def test_size_and_encoding_may_change_from_frame_to_frame(spotter, on_device):
    with Detector(spotter, **on_device) as detector:
        for side, encoding, code in [
            (64, "rgb8", cv2.COLOR_BGR2RGB),
            (2048, "bgra8", cv2.COLOR_BGR2BGRA),
            (320, "rgba8", cv2.COLOR_BGR2RGBA),
        ]:
            found = detector.detect(cv2.cvtColor(scene(("red", 0, 0), size=(side, side)), code), encoding)
            assert (found.labels, found.boxes.tolist()) == (["red"], [[0, 0, side / 8, side / 8]])
        assert detector.detect(red_at(1)[:, ::-1]).boxes.tolist() == [[240, 0, 280, 40]]
        assert detector.detect(np.zeros((5, 7), np.uint8), "mono8").boxes.shape == (0, 4)


def test_boxes_are_clipped_and_those_in_the_padding_are_dropped(spotter, on_device):
    with Detector(spotter, score_thresh=0.01, **on_device) as detector:
        found = detector.detect(np.full((50, 320, 3), (0, 0, 255), np.uint8))
    assert sorted({(top, bottom) for _, top, _, bottom in found.boxes.tolist()}) == [(0, 25), (25, 50)]


def test_multi_label(spotter, on_device):
    for multi_label, labels in [(False, ["red"]), (True, ["red", "green"])]:
        with Detector(spotter, multi_label=multi_label, **on_device) as detector:
            assert detector.detect(scene(("yellow", 0, 0))).labels == labels


def test_settings_change_while_running(spotter, on_device):
    pixels = scene(("red", 0, 0), ("green", 40, 0), ("blue", 80, 0))
    with Detector(spotter, classes=["blue", 0], **on_device) as detector:
        assert detector.detect(pixels).labels == ["red", "blue"]
        with pytest.raises(InputError, match=r"none of the model's 3 classes is 'gren' \(did you mean 'green'"):
            detector.classes = ["gren"]
        assert detector.classes == ["blue", "0"]
        detector.classes = []
        detector.max_detections = 2
        assert detector.detect(pixels).labels == ["red", "green"]
        detector.score_thresh = 1
        assert detector.detect(pixels).labels == []
        detector.score_thresh = detector.nms_thresh = None
        assert (detector.score_thresh, detector.nms_thresh) == (0.25, 0.7)


def test_threads_get_their_own_answers(spotter, on_device):
    with Detector(spotter, **on_device) as detector, ThreadPoolExecutor(8) as pool:
        lefts = list(pool.map(lambda index: detector.detect(red_at(index % 8)).boxes[0, 0], range(400)))
    assert lefts == [index % 8 * 40 for index in range(400)]


def test_detect_many_keeps_order_though_the_source_reuses_its_buffer(spotter, on_device):
    def frames():
        buffer = scene()
        for index in range(50):
            buffer[:] = red_at(index % 8)
            yield buffer

    with Detector(spotter, **on_device) as detector:
        assert [found.boxes[0, 0] for found in detector.detect_many(frames())] == [i % 8 * 40 for i in range(50)]
        assert list(detector.detect_many([])) == []


def test_detect_many_yields_all_that_came_before_a_bad_frame(spotter):
    with Detector(spotter, device="cpu") as detector:
        results = detector.detect_many([red_at(0), red_at(1), None, red_at(2)])
        assert [next(results).boxes[0, 0] for _ in range(2)] == [0, 40]
        with pytest.raises(InputError, match="must be a NumPy array, not NoneType"):
            next(results)


def test_an_abandoned_detect_many_leaves_nothing_open(spotter):
    with Detector(spotter, device="cpu") as detector:
        counts = []
        for _ in range(5):
            next(detector.detect_many([red_at(1)] * 9))
            counts.append(len(os.listdir("/proc/self/fd")))
        assert len(set(counts)) == 1
        assert detector.detect(red_at(3)).boxes[0, 0] == 120


def test_a_closed_detector_says_so(spotter):
    detector = Detector(spotter, device="cpu")
    detector.close()
    detector.close()
    with pytest.raises(DetectorError, match="the detector is closed"):
        detector.detect(scene())


def test_names_are_numbers_unless_given_and_must_fit(tmp_path):
    model = spotters.write(tmp_path / "nameless.onnx", names=None)
    with Detector(model, device="cpu") as detector:
        assert detector.detect(scene(("blue", 0, 0))).labels == ["2"]
        with pytest.raises(InputError, match="80 names, but the model has 3 classes"):
            Detector(model, device="cpu", label_names="coco")


def test_a_descriptor_says_what_the_file_cannot(spotter, tmp_path):
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    (tmp_path / "m.yaml").write_text(
        f"weights: {spotter}\nlabel_names: names.txt\ninput: {{channels: bgr, resize: stretch}}"
    )
    pixels = cv2.resize(red_at(1), (640, 160), interpolation=cv2.INTER_NEAREST)
    with Detector(tmp_path / "m.yaml", device="cpu") as detector:
        found = detector.detect(pixels)
    assert (found.labels, found.boxes.tolist()) == (["c"], [[80, 0, 160, 20]])


def test_a_model_that_answers_nan_is_refused(tmp_path):
    with pytest.raises(DetectorError, match="not finite"):
        Detector(spotters.write(tmp_path / "nan.onnx", gain=float("nan")))


def test_a_client_loads_neither_engine_and_survives_a_fork(spotter):
    script = f"""
import os, sys, numpy
from jsk_dl_perception import Detector
with Detector({str(spotter)!r}) as detector:
    child = os.fork()
    pixels = numpy.full((64, 64, 3), (255, 0, 0) if child else (0, 255, 0), "u1")
    labels = {{detector.detect(pixels).labels[0] for _ in range(100)}}
if not child:
    os._exit(labels != {{"green"}})
print(labels, os.wait()[1], {{"cupy", "cudnn", "onnx", "onnxruntime", "torch"}} & set(sys.modules))
"""
    assert start_python("-c", script, stdout=subprocess.PIPE).communicate()[0] == "{'blue'} 0 set()\n"


def test_the_signature_is_the_table_of_settings():
    defaults = {name: parameter.default for name, parameter in inspect.signature(Detector).parameters.items()}
    assert defaults == {name: setting.default for name, setting in DETECTOR.items()} | {"score_thresh": 0.25}


def test_a_setting_that_is_given_to_a_call_holds_for_that_call_alone(spotter, on_device):
    pixels = scene(("red", 0, 0), ("green", 40, 0), ("blue", 80, 0))
    with Detector(spotter, classes=["red", "blue"], **on_device) as detector:
        assert detector.detect(pixels, classes="green").labels == ["green"]
        assert detector.detect(pixels, classes=[]).labels == ["red", "green", "blue"]
        assert detector.detect(pixels, score_thresh=1).labels == []
        assert [found.labels for found in detector.detect_many([pixels] * 3, max_detections=1)] == [["red"]] * 3
        with pytest.raises(InputError, match="nms_thresh must be a number from 0 to 1"):
            detector.detect(pixels, nms_thresh=2)
        with pytest.raises(InputError, match="purple"):
            detector.detect(pixels, classes=["purple"])
        assert detector.detect(pixels).labels == ["red", "blue"]
        assert (detector.score_thresh, detector.max_detections, detector.classes) == (0.25, 100, ["red", "blue"])


def test_pixel_range_as_an_argument_an_attribute_and_for_one_call(spotter):
    twelve_bits = scene(("red", 80, 120)).astype(np.uint16) * 16
    with Detector(spotter, device="cpu", pixel_range="full") as detector:
        assert detector.detect(twelve_bits, "bgr16").labels == []
        assert detector.detect(twelve_bits, "bgr16", pixel_range=[0, 4095]).labels == ["red"]
        assert next(detector.detect_many([twelve_bits], "bgr16", pixel_range="auto")).labels == ["red"]
        detector.pixel_range = None
        assert (detector.pixel_range, detector.detect(twelve_bits, "bgr16").labels) == ("auto", ["red"])
        with pytest.raises(InputError, match="pixel_range must be"):
            detector.pixel_range = [9, 1]
