"""torchvision's head. test/peers has its real exports."""

import numpy as np

from support.exports import detect_on_cpu, load, saved, self_contained
from support.networks import noise


def test_its_classes_count_from_one_and_its_outputs_may_be_empty(tmp_path):
    model = load(saved(self_contained(0.5), tmp_path))
    assert (model.provenance.head, model.canvas.size, model.class_count) == ("torchvision", (8, 8), 2)
    frame = noise()
    assert detect_on_cpu(model, frame).shape == (0, 6)
    frame.pixels[:] = 0, 0, 255
    np.testing.assert_allclose(detect_on_cpu(model, frame), [[8, 9, 10, 11, 1, 1]], atol=1e-3)
