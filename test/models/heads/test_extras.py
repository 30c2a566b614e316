"""A head's extra per-box outputs, from the head to an engine's result. test/engines has their gathering on a GPU."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.results import result_dtype
from jsk_dl_perception.models import heads
from jsk_dl_perception.models.extras import RESERVED_NAMES
from jsk_dl_perception.models.heads.yolo import YoloV8
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.loading import aspect_matching_canvas, crop_model
from jsk_dl_perception.models.model import ExtraOutput
from jsk_dl_perception.models.quantization import quantize_model
from support.exports import ALL_CANDIDATES, FRAME, load, saved, yolo


class YoloV8WithExtras(YoloV8):
    """Gives each box's left edge and its two corners again, so that a row shows whether it belongs to its box."""

    def decode(self, builder):
        decoded = super().decode(builder)
        left = ExtraOutput(builder.slice(decoded.boxes, 0, 1))
        return replace(decoded, extras={"left": left, "corners": ExtraOutput(decoded.boxes, shape=(2, 2))})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "HEADS", [YoloV8WithExtras])
        return load(saved(yolo("yolov8", 2), tmp_path_factory.mktemp("extras")))


def assert_gives_extras(model):
    assert model.extras == {"left": (), "corners": (2, 2)}
    result = CpuRunner(model, 1).run(FRAME, ALL_CANDIDATES)
    assert len(result) > 3
    np.testing.assert_array_equal(result["left"], result["box"][:, 0])
    np.testing.assert_array_equal(result["corners"], result["box"].reshape(-1, 2, 2))


def test_a_change_of_the_head_alone_reaches_the_engines(model):
    assert_gives_extras(model)
    assert compile_model(model, "fp32").cpu_subgraph is None


def test_they_are_cropped_for_match_aspect(model):
    assert aspect_matching_canvas(model).step == 32
    cropped = crop_model(model, (416, 192))
    assert_gives_extras(cropped)
    assert compile_model(cropped, "fp32").cpu_subgraph is None


def test_they_are_kept_in_an_export(model, tmp_path):
    assert_gives_extras(load(saved(as_portable(model, None), tmp_path)))


def test_they_are_kept_in_a_quantised_export(model, tmp_path):
    assert_gives_extras(load(saved(as_portable(quantize_model(model, [FRAME]), None), tmp_path)))


@pytest.mark.parametrize("name", [*RESERVED_NAMES, "", "two words"])
def test_a_name_that_cannot_be_a_field_of_the_result_is_refused(model, name):
    assert result_dtype({}, has_masks=True).names == RESERVED_NAMES
    with pytest.raises(InputError, match=f"an extra output cannot be named '{name}'"):
        replace(model, extras={name: ()})


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        *(
            (damaged, "`extras` must map each name to a list of whole numbers")
            for damaged in (None, 7, "left", [["left", []]], {"left": 1}, {"left": "22"}, {"left": [1.5]})
        ),
        ({"score": [], "corners": [2, 2]}, "an extra output cannot be named 'score'"),
        ({"left": [], "corners": [-2, -2]}, "the extra output 'corners' cannot have the shape [-2, -2]"),
        ({}, "`extras` does not list the graph's other outputs"),
        ({"corners": [2, 2], "left": []}, "`extras` does not list the graph's other outputs"),
        ({"left": [], "corners": [2]}, "the extra output 'corners' is float32 [2184, 2, 2], not float32 [2184, 2]"),
        ({"left": [10**12], "corners": [2, 2]}, "the extra output 'left' is float32 [2184], not"),
    ],
)
def test_an_export_whose_metadata_misstates_them_is_refused(model, tmp_path, extras, cause):
    proto = as_portable(model, None)
    (entry,) = proto.metadata_props
    helper.set_model_props(proto, {"jsk_dl": json.dumps({**json.loads(entry.value), "extras": extras})})
    with pytest.raises(InputError, match=re.escape(f"m.onnx: its metadata `jsk_dl` is damaged ({cause}")):
        load(saved(proto, tmp_path))
