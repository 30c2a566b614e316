"""Whole detectors, compiled and run on the emulator."""

import cv2
import pytest

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model
from support.emulator import EmulatedRunner
from support.machine import shared
from support.networks import assert_agrees
from support.real_models import MODELS

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("name", MODELS)
def test_a_real_models_plan_agrees_with_onnx_runtime_and_holds_every_convolution(name):
    model = import_model(resolve_model(str(shared(f"models/{MODELS[name][0]}"))))
    runner = EmulatedRunner(model, use_cudnn=False)
    frame = Frame(cv2.imread(str(shared("data/photos/faces.jpg"))), "bgr8")
    assert_agrees(runner, model, frame, DetectionParams(0.1, model.nms_thresh, 100, multi_label=True))
    assert runner.cpu_subgraph is None
