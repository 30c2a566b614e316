"""ChainerCV's snapshots. Their boxes are compared in test_caffe.py, with OpenCV, and in test/peers, with ChainerCV."""

import os
import pickle
import re

import numpy as np
import pytest

from jsk_dl_perception import InputError
from support import caffe_files as caffe
from support.exports import load

FIRST_ARRAYS = {"multibox/conf/0/b": np.zeros(12), "extractor/conv1_1/W": np.zeros((64, 3, 3, 3))}


def test_a_whole_trainers_snapshot_gives_the_same_model(tmp_path):
    plain = caffe.write_as_chainer(tmp_path / "plain.npz", caffe.seeded_blobs(caffe.vgg_ssd(300, classes=1)))
    with np.load(plain) as arrays:
        nested = {f"updater/model:main/model/{name}": values for name, values in arrays.items()}
    np.savez(tmp_path / "trainer.npz", **nested, **{"extensions/LogReport/_trigger": np.array(None)})
    model = load(tmp_path / "trainer.npz")
    assert (model.class_count, model.canvas.size) == (1, (300, 300))
    assert model == load(plain)


def test_nothing_is_unpickled(tmp_path):
    class Canary:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "m.npz", **FIRST_ARRAYS | {"extractor/conv1_1/W": np.array([Canary()])})
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Canary()))
    for name, message in [("m.npz", "holds object, not floats"), ("pickle.npz", r"no \.npz file")]:
        with pytest.raises(InputError, match=message):
            load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"predictor/W": np.zeros(3)}, "those of no known network"),
        (FIRST_ARRAYS, "it has no array extractor/conv1_1/b"),
        (
            FIRST_ARRAYS | {"extractor/conv1_1/W": np.zeros((64, 1, 3, 3))},
            "has the shape [64, 1, 3, 3], not [64, 3, 3, 3]",
        ),
        (FIRST_ARRAYS | {"multibox/conf/0/b": np.zeros(4)}, "it has 0 classes"),
    ],
)
def test_another_network_is_refused(tmp_path, arrays, message):
    np.savez_compressed(tmp_path / "m.npz", **arrays)
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path / "m.npz")
