"""SSD's backbone, whose graph needs no PyTorch to be built."""

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from jsk_dl_perception import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.importers.building_blocks import FeatureMap
from jsk_dl_perception.models.model import PIXELS
from jsk_dl_perception.training.architectures.resnet import BACKBONES, ResNet
from jsk_dl_perception.training.architectures.ssd import SsdGraph
from support import shapes

# ImageNet's numbers for its house cats, and for espresso.
CLASSES = {"chelsea": {281, 282, 285}, "coffee": {967}}


@pytest.mark.parametrize("name", BACKBONES)
def test_ssds_backbone_still_classifies_photos(name):
    photos = pytest.importorskip("skimage.data")
    if not BACKBONES[name].path.exists():
        pytest.skip(f"download refused, or not tried: `scripts/test --train` downloads {name}")
    weights = load_file(BACKBONES[name].path)
    model = SsdGraph(300, 1, weights, seed=0).model.graph
    (features,) = (node.input[0] for node in model.graph.node if "ssd.extra3.0.weight" in node.input)
    model.graph.output.append(helper.make_tensor_value_info(features, TensorProto.FLOAT, None))
    session = open_session(model, 1)
    for photo, classes in CLASSES.items():
        pooled = session.run({PIXELS: cv2.resize(getattr(photos, photo)(), (300, 300))[None]})[2].mean(axis=(0, 2, 3))
        assert (weights["fc.weight"] @ pooled + weights["fc.bias"]).argmax() in classes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer2.0.se.fc1.weight": np.zeros(4)}, "which no plain ResNet has"),
        ({"layer3.0.bn2.running_var": None}, r"it has no layer3\.0\.bn2\.running_var"),
        ({"layer2.0.conv1.weight": np.zeros((12, 5, 3, 3))}, "does not fit its neighbours"),
    ],
)
def test_another_backbone_is_refused(change, message, tmp_path):
    changed = load_file(shapes.resnet(tmp_path / "r")) | change
    weights = {name: array for name, array in changed.items() if array is not None}
    with pytest.raises(InputError, match=message):
        ResNet(Builder(), weights).build(FeatureMap("x", (1, 3, 64, 64)))
