"""The real ResNet, which needs no PyTorch to be built."""

import cv2
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.model import PIXELS
from jsk_dl_perception.training.ssd.backbones import BACKBONES
from jsk_dl_perception.training.ssd.graph import Graph

# ImageNet's numbers for its house cats, and for espresso.
CLASSES = {"chelsea": {281, 282, 285}, "coffee": {967}}


@pytest.mark.parametrize("name", BACKBONES)
def test_ssds_backbone_still_classifies_photos(name):
    photos = pytest.importorskip("skimage.data")
    if not BACKBONES[name].path.exists():
        pytest.skip(f"needs {name}, which a run with `--weights {name}` downloads")
    arrays = load_file(BACKBONES[name].path)
    model = Graph(300, 1, arrays, 0).model.graph
    (features,) = (node.input[0] for node in model.graph.node if "ssd.extra3.0.weight" in node.input)
    model.graph.output.append(helper.make_tensor_value_info(features, TensorProto.FLOAT, None))
    session = open_session(model, 1)
    for photo, classes in CLASSES.items():
        pooled = session.run({PIXELS: cv2.resize(getattr(photos, photo)(), (300, 300))[None]})[2].mean(axis=(0, 2, 3))
        assert (arrays["fc.weight"] @ pooled + arrays["fc.bias"]).argmax() in classes
