import re
from pathlib import Path

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.settings import NODE
from support.machine import ROOT


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("score_thresh", 1, 1.0),
        ("score_thresh", "0.5", 0.5),
        ("score_thresh", np.float32(0.5), 0.5),
        ("score_thresh", 0, 0.0),
        ("score_thresh", "", None),
        ("max_detections", "", 100),
        ("max_detections", 5.0, 5),
        ("cpu_fallback", "False", False),
        ("classes", [], None),
        ("classes", "[]", None),
        ("classes", 0, "0"),
        ("classes", ("cup", 3), ["cup", "3"]),
        ("classes", "['cup', traffic light]", ["cup", "traffic light"]),
        ("classes", "cup,dog", ["cup", "dog"]),
        ("model", Path("a.onnx"), "a.onnx"),
        ("device", "cuda:1", "cuda:1"),
        ("pixel_range", "full", "full"),
        ("pixel_range", "0,4095", (0, 4095)),
        ("pixel_range", "[7500, 8300]", (7500, 8300)),
        ("pixel_range", np.array([0.0, 1023.0]), (0, 1023)),
        ("roi", "[0, 10, 640, 480]", (0, 10, 640, 480)),
        ("roi", np.float32([1, 2, 3, 4]), (1, 2, 3, 4)),
        ("roi", [], None),
    ],
)
def test_values_are_read_as_meant(name, given, meant):
    value = NODE[name].parse(given)
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("score_thresh", 25, "a number from 0 to 1, not 25"),
        ("score_thresh", float("nan"), "a number from 0 to 1"),
        ("score_thresh", True, "a number from 0 to 1"),
        ("max_detections", 1.5, "a whole number from 1 to 10000"),
        ("cpu_threads", 0, "a whole number from 1 to 256"),
        ("device", "gpu", "cuda, cuda:N or cpu, not 'gpu'"),
        ("device", 0, "cuda, cuda:N or cpu"),
        ("precision", "int8", "auto, fp16 or fp32"),
        ("use_cudnn", "maybe", "true or false"),
        ("classes", {"a": 1}, "a list of names or ids"),
        *(
            ("pixel_range", given, "auto, full, or [low, high] from 0 to 65535")
            for given in ("12", 4095, [9, 9], [-1, 9], [0, 65536], [0, 0.5], [1, 2, 3], "0,nan", "wide")
        ),
        *(
            ("roi", given, "[x1, y1, x2, y2] in whole pixels")
            for given in ("1234", 1234, [0, 0, 9], [9, 0, 9, 9], [0, 9, 9, 1], [-1, 0, 9, 9], [0.1, 0.1, 0.9, 0.9])
        ),
    ],
)
def test_a_bad_value_is_refused_with_what_is_expected(name, given, expected):
    with pytest.raises(InputError, match=re.escape(f"{name} must be {expected}")):
        NODE[name].parse(given)


def test_the_manual_lists_every_setting():
    assert re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE) == list(NODE)
