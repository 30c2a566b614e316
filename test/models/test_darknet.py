import struct

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.models.importers import import_model
from jsk_dl_perception.models.locate import locate
from jsk_dl_perception.models.model import PIXELS
from jsk_dl_perception.models.sessions import open_session
from support.networks import noise

HEAD = "[convolutional]\nfilters=14\nsize=1\nactivation=linear\n[yolo]\nanchors=4,6, 9,7, 20,12\nclasses=2\nnum=3\n"
CFG = f"""[net]
width=32
height=16
channels=3
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
[convolutional]
filters=8
groups=8
size=3
pad=1
activation=linear
[dropout]
probability=.2
[shortcut]
from=-3
activation=linear
[maxpool]
size=2
stride=2
[maxpool]
size=2
stride=1
{HEAD}mask=1,2
scale_x_y=1.2
[route]
layers=-3
[upsample]
stride=2
[route]
layers=-1,0
{HEAD}mask=0,1
"""


def write(folder, cfg=CFG, header=None, change=0):
    random = np.random.default_rng(0)
    norm = np.concatenate([random.normal(0, 0.5, 24), random.uniform(0.5, 2, 8)])
    rest = random.normal(0, 0.25, 8 * 27 + 8 + 8 * 9 + 14 + 14 * 8 + 14 + 14 * 16 + change)
    header = header or struct.pack("<3iq", 0, 2, 0, 99)
    (folder / "m.weights").write_bytes(header + np.concatenate([norm, rest]).astype("<f4").tobytes())
    (folder / "m.cfg").write_bytes(cfg.encode())
    return str(folder / "m.weights")


def outputs(path):
    return open_session(import_model(locate(path)).graph).run({PIXELS: noise(32, 16).pixels[None]})


@pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromDarknet"), reason="the oracle needs OpenCV 4")
def test_every_layer_agrees_with_opencv(tmp_path):
    boxes, scores = outputs(write(tmp_path))
    (tmp_path / "all.cfg").write_text(CFG.replace("num=3\n", "num=3\nthresh=0.00001\n"))
    net = cv2.dnn.readNetFromDarknet(str(tmp_path / "all.cfg"), str(tmp_path / "m.weights"))
    net.setInput(cv2.dnn.blobFromImage(noise(32, 16).pixels, 1 / 255))
    rows = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
    expected = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]) * [32, 16, 32, 16]
    np.testing.assert_allclose(boxes, expected, atol=1e-3)
    np.testing.assert_allclose(scores, rows[:, 5:], atol=1e-5)


def test_spelling_and_the_old_header_change_nothing(tmp_path):
    expected = outputs(write(tmp_path))
    untidy = "\ufeff# mine\r\n" + CFG.replace("=", " = ").replace("\n", " # note\r\n\r\n")
    write(tmp_path, untidy, struct.pack("<4i", 0, 1, 0, 99))
    for found, wanted in zip(outputs(str(tmp_path / "m.cfg")), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("change", [-1, 1, -400])
def test_weights_of_the_wrong_length_are_refused(tmp_path, change):
    with pytest.raises(InputError, match=rf"has {2788 + 4 * change} bytes, but m\.cfg needs 2788"):
        outputs(write(tmp_path, change=change))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[dropout]", "[lstm]", r"line 18: \[lstm\] is not supported"),
        ("activation=leaky", "activation=selu", "line 11: activation selu is not supported"),
        ("groups=8", "groups=8\nantialiasing=1", r"line 15: antialiasing=1 in \[convolutional\] is not supported"),
        ("stride=2\npad", "stride=two\npad", "line 9: stride must be numbers"),
        ("from=-3", "from=7", "line 21: from must name layers before this one"),
        ("classes=2", "classes=3", "classes=3 needs filters=16 in the layer before, not 14"),
        ("width=32", "width=34", "must be multiples of 32"),
        ("channels=3", "channels 3", r"line 4: expected \[section\] or key=value"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        outputs(write(tmp_path, CFG.replace(old, new, 1)))
