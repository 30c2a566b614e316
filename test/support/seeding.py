"""Seeded weights with which boxes appear, for networks that come without any."""

import cv2
import numpy as np
import pytest

from support.machine import shared

needs_opencv_4 = pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromDarknet"), reason="the oracle needs OpenCV 4")
#: The arguments with which `Detector` gives every candidate, without NMS.
CANDIDATES = {"precision": "fp32", "multi_label": True, "score_thresh": 0.2, "nms_thresh": 1, "max_detections": 10_000}


def photo(name="dog"):
    """Return a photo of the test data, in BGR."""
    return cv2.imread(str(shared(f"data/photos/{name}.jpg")))


def kernel(random, *shape, gain=2.0):
    """Return a kernel with He's initialisation, which keeps a signal's strength through a ReLU."""
    fan_in = np.prod(shape[1:])
    return random.standard_normal(shape, np.float32) * np.float32(np.sqrt(gain / fan_in))


def rescale(weights, bias, output, means, spread):
    """Change a convolution in place, so that on the photo that gave `output` its channels have these statistics."""
    values = output[0].reshape(len(bias), -1)
    # Centring each channel of a few values would leave little but rounding errors.
    centres = values.mean(axis=1) if values.shape[1] > 8 else np.zeros(len(bias))
    gains = np.resize(spread, len(bias)) / (values - centres[:, None]).std()
    weights *= gains.astype(np.float32)[:, None, None, None]
    bias[:] = (bias - centres) * gains + np.resize(means, len(bias))
