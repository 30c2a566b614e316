"""Seeded weights with which boxes appear, for networks that come without any."""

import cv2
import numpy as np
import pytest

from support.machine import shared

needs_opencv_4 = pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromDarknet"), reason="the oracle needs OpenCV 4")
# Through `Detector`, every candidate and no NMS.
CANDIDATES = {"precision": "fp32", "multi_label": True, "score_thresh": 0.2, "nms_thresh": 1, "max_detections": 10_000}


def photo(name="dog"):
    return cv2.imread(str(shared(f"data/photos/{name}.jpg")))


def kernel(random, *shape, gain=2.0):
    """A kernel that keeps a signal's strength through a ReLU."""
    return random.standard_normal(shape, np.float32) * np.float32(np.sqrt(gain / np.prod(shape[1:])))


def rescale(weights, bias, output, means, spread):
    """Change a convolution in place, so that on the photo that gave `output` its channels have these means."""
    values = output[0].reshape(len(bias), -1)
    centres = values.mean(axis=1) if values.shape[1] > 8 else np.zeros(len(bias))
    gains = np.resize(spread, len(bias)) / (values - centres[:, None]).std()
    weights *= gains.astype(np.float32)[:, None, None, None]
    bias[:] = (bias - centres) * gains + np.resize(means, len(bias))
