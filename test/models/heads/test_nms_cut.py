"""Exports that are cut before their NMS, beside the same files with their own NMS left in. test/peers has real ones."""

import json
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from onnx import helper

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.importers.portable import as_portable
from support.exports import load, saved
from support.networks import noise
from support.nms_exports import SIZE, best_class_export, every_class_export
from support.oracle import table_of

FRAME = noise(*SIZE)
ULTRALYTICS = BuiltInNms(float(np.float32(0.3)), float(np.float32(0.45)), box_limit=40)
SSD = BuiltInNms(0.125, float(np.float32(0.55)), box_limit=60, multi_label=True)
TORCHVISION = "head: torchvision\nclass_count: 3"
TENSORFLOW = "input: {std: 255}"
EXPORTS = {
    "class-wise": (best_class_export, "", ULTRALYTICS),
    "agnostic": (partial(best_class_export, agnostic=True), "", replace(ULTRALYTICS, agnostic=True)),
    "few boxes": (partial(best_class_export, limit=4), "", replace(ULTRALYTICS, box_limit=4)),
    "torchvision": (partial(every_class_export, "torchvision"), TORCHVISION, replace(SSD, candidate_limit=70)),
    "clipped first": (partial(every_class_export, "tensorflow", clips_first=True), TENSORFLOW, SSD),
    "clipped last": (partial(every_class_export, "tensorflow"), TENSORFLOW, replace(SSD, clip_to=SIZE)),
}
SETTINGS = [
    DetectionParams(0.001, 1, 1000, multi_label=True),
    DetectionParams(0.001, 1, 1000),
    DetectionParams(0.6, 1, 7),
    DetectionParams(0.1, 1, 100, classes=[1]),
    DetectionParams(0.1, 0.2, 100, multi_label=True),
    DetectionParams(0.1, 0.7, 100, agnostic_nms=True),
]


@pytest.mark.parametrize("name", EXPORTS)
def test_every_setting_gives_what_it_gives_after_the_files_own_nms(tmp_path, name):
    make, descriptor, expected = EXPORTS[name]
    path = saved(make(), tmp_path, descriptor)
    model = load(path)
    with patch("jsk_dl_perception.models.heads.nms_cut.identify_nms", return_value=None):
        whole = load(path)
    assert model.nms_rules.built_in == expected and whole.nms_rules.built_in is None
    assert (model.nms_thresh, model.box_limit, model.provenance) == (1, None, whole.provenance)
    assert compile_model(model, "fp16").cpu_subgraph is None

    runners = [CpuRunner(each, 1) for each in (model, whole)]
    for params in SETTINGS:
        found, own = (table_of(runner.run(FRAME, params)) for runner in runners)
        # The client clips boxes to the frame.
        for rows in (found, own):
            rows[:, :4] = rows[:, :4].clip(0, SIZE * 2)
        assert len(own)
        np.testing.assert_allclose(found, own, rtol=1e-6)
    assert load(saved(as_portable(model, None), tmp_path)).nms_rules == model.nms_rules


@pytest.mark.parametrize(
    "oddity",
    ["drops small boxes", "limits the candidates of all classes", "computes its threshold", "changes its scores", None],
)
def test_any_other_nms_stays_in_the_file(tmp_path, oddity):
    proto = best_class_export(oddity=oddity) if oddity else every_class_export("tensorflow", limit_per_class=50)
    model = load(saved(proto, tmp_path, TENSORFLOW))
    assert model.nms_rules.built_in is None and compile_model(model, "fp16").cpu_subgraph.convolution_count == 0
    assert len(CpuRunner(model, 1).run(FRAME, SETTINGS[0]))


def test_damaged_metadata_of_the_packages_export_is_refused(tmp_path):
    proto = as_portable(load(saved(best_class_export(), tmp_path)), None)
    metadata = json.loads(proto.metadata_props[0].value)
    for damage in ({"box_limit": 0}, {"iou_thresh": 2}, {"gaussian_scale": 0.1}, {"clip_to": [5]}, {"box_limit": None}):
        content = metadata | {"built_in_nms": metadata["built_in_nms"] | damage}
        helper.set_model_props(proto, {"jsk_dl": json.dumps(content)})
        with pytest.raises(InputError, match="is damaged"):
            load(saved(proto, tmp_path))
