"""Each parser on seeded damage to a good input, and on inputs at its limits."""

import io
import math
import zipfile

import cv2
import numpy as np
import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.graph.ir import attributes
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.images.encodings import decode_message, to_colour, to_frame, unpack_image
from jsk_dl_perception.models.descriptor import Descriptor, read_descriptor
from jsk_dl_perception.models.importers.darknet import build_darknet
from jsk_dl_perception.models.importers.darknet.files import read_cfg
from jsk_dl_perception.models.importers.npz import NpzReader
from jsk_dl_perception.models.model import PIXELS
from jsk_dl_perception.models.names import check_names, read_names
from support import caffe_files, cameras, darknet_files
from support.damage import assert_withstands, damaged_bytes, damaged_text, random_text
from support.exports import load, yolo

pytestmark = [pytest.mark.extended, pytest.mark.timeout(3600)]
DESCRIPTOR = """weights: w/m.weights
config: ~/m.cfg
head: darknet
class_count: 2
input: {size: [320, 240], channels: bgr, mean: &m [104, 117, 123], std: *m, resize: letterbox, pad: 0}
label_names: {0: face, 1: "hand"}
"""
TEXTS = ("m.cfg", "m.prototxt")
NAMES = {
    "a.names": "cat\n\n猫\n",
    "a.yaml": "nc: 3\nnames:\n  0: cat\n  1: ''\n  2: \"猫\"\n",
    "a.prototxt": 'item { name: "background" label: 0 }\nitem { name: "cat" label: 1 }\nitem { label: 3 name: "\\7" }',
    "a.data": "classes = 3\ntrain = t.txt\nnames = data/good.names\n",
}


def write_good_models(folder):
    """Write a Darknet model and a Caffe model, both named m."""
    darknet_files.write(folder)
    (folder / "m.prototxt").write_text(caffe_files.SMALL)
    (folder / "m.caffemodel").write_bytes(caffe_files.caffemodel(caffe_files.seeded_blobs(caffe_files.SMALL)))


def assert_runs(model, seed):
    """Assert that a model's graph is valid, and unless it is large, that it gives scores for each of its boxes."""
    width, height = model.canvas.size
    try:
        session = open_session(model.graph, optimise=False)
        if width * height <= 128 * 128 and not is_large(model.graph):
            boxes, scores = session.run({PIXELS: np.zeros((1, height, width, 3), np.uint8)})
            assert (boxes.shape[1], scores.shape) == (4, (len(boxes), model.class_count)), f"seed {seed}"
    except InputError as error:
        pytest.fail(f"seed {seed} gave a graph that is not valid: {error}")


def is_large(graph):
    """Return whether a run would take much memory or time, as it may within the limits."""
    tensors = onnx.shape_inference.infer_shapes(graph).graph.value_info
    sizes = [math.prod(dim.dim_value for dim in tensor.type.tensor_type.shape.dim) for tensor in tensors]
    windows = [math.prod(attributes(node).get("kernel_shape", ())) for node in graph.graph.node]
    return max(sizes) * max(windows) > 1 << 22


@pytest.mark.parametrize("name", ["m.cfg", "m.weights", "m.prototxt", "m.caffemodel", "m.onnx"])
def test_a_models_files(tmp_path, name):
    path = tmp_path / name
    write_good_models(tmp_path)
    good = yolo("topk", 1, size=(128, 128), channels=1).SerializeToString() if name == "m.onnx" else path.read_bytes()
    damages = [damaged_text, damaged_text, damaged_bytes, random_text] if name in TEXTS else [damaged_bytes]

    def read(seed):
        path.write_bytes(damages[seed % len(damages)](good, seed))
        model = load(path)
        # Only a graph that the importer has built itself must be valid.
        if name != "m.onnx":
            assert_runs(model, seed)

    # A number may become a large input size, whose grid of boxes takes this much.
    assert_withstands(read, 200 if name in TEXTS else 100, mebibytes=256)


def test_a_cfg_of_any_layers_gives_a_graph_that_runs(tmp_path):
    cfgs = list(darknet_files.SMALL.values())

    def weights(_name, shape):
        # The weights' length would refuse nearly every change, so there are always as many as the cfg asks for.
        if math.prod(shape) > 1 << 20:
            raise InputError("no weights file of this test would be so large")
        return np.full(shape, 0.01, np.float32)

    def read(seed):
        damage = random_text if seed % 5 == 0 else damaged_text
        (tmp_path / "m.cfg").write_bytes(damage(cfgs[seed % len(cfgs)].encode(), seed))
        model, _ = build_darknet(Descriptor("m.weights"), read_cfg(tmp_path / "m.cfg"), weights)
        assert_runs(model, seed)

    assert_withstands(read, 200, mebibytes=256)


def test_an_npz_archive():
    file = io.BytesIO()
    np.savez_compressed(file, first=np.ones((3, 4), "f4"), second=np.ones(5))
    with zipfile.ZipFile(file) as archive:
        member = archive.read("first.npy")

    def read(seed):
        if seed % 2:
            data = io.BytesIO(damaged_bytes(file.getvalue(), seed))
        else:
            # The archive's checksums would hide damage to an array's own header.
            data = io.BytesIO()
            with zipfile.ZipFile(data, "w") as archive:
                archive.writestr("first.npy", damaged_text(member, seed))
        assert NpzReader(data).read("first", 3, 4).shape == (3, 4)

    assert_withstands(read, 400)


def test_a_descriptor(tmp_path):
    def read(seed):
        (tmp_path / "m.yaml").write_bytes(damaged_text(DESCRIPTOR.encode(), seed))
        assert read_descriptor(tmp_path / "m.yaml").weights

    assert_withstands(read, 200)


@pytest.mark.parametrize("name", NAMES)
def test_names(tmp_path, name):
    (tmp_path / "good.names").write_text(NAMES["a.names"])

    def read(seed):
        (tmp_path / name).write_bytes(damaged_text(NAMES[name].encode(), seed))
        assert all(check_names(read_names(str(tmp_path / name)), 3))

    assert_withstands(read, 150)


def test_image_buffers():
    def read(seed):
        random = np.random.default_rng(seed)
        encoding = random.choice(cameras.ENCODINGS)
        fields = cameras.message_fields(cameras.in_encoding(cameras.NOISE, encoding), encoding)
        for key in random.choice(["width", "height", "step"], random.integers(3)):
            fields[key] = int(random.choice([0, 1, 2, 3, fields[key] + 1, max(0, fields[key] - 1), 8192, 2**32 - 1]))
        encoding = random.choice([encoding, encoding, *random.choice([*cameras.ENCODINGS, "", "32FC1"], 1)])
        data = fields["data"][: random.choice([0, 99, 10**6, 10**6])]
        width = fields["width"]
        height = fields["height"]
        frame = to_frame(unpack_image(data, encoding, width, height, fields["step"], seed % 2), encoding)
        assert to_colour(frame, "rgb").shape == (height, width, 3)

    assert_withstands(read, 1500)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".bmp", ".webp"])
def test_compressed_images(suffix):
    good = cv2.imencode(suffix, cameras.NOISE)[1].tobytes()
    # A header may come to state any size up to the limit, which is 192 MiB of pixels.
    assert_withstands(lambda seed: decode_message(damaged_bytes(good, seed), ""), 300, mebibytes=200)


BILLION_LAUGHS = "a: &a0 [x, x, x, x]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30))
LARGEST_NET = "[net]\nwidth=4096\nheight=4096\n"
YOLO_HEAD = "[convolutional]\nfilters=6\n[yolo]\nanchors=1,1\nclasses=1\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.yaml", BILLION_LAUGHS + "weights: *a30", "more than 200000 values"),
        ("m.yaml", "weights: " + "[" * 9999, "nested more than 32 deep"),
        ("m.yaml", "#" * 2**20 + "\nweights: a", "larger than the limit of 1 MiB"),
        ("m.cfg", LARGEST_NET + "[dropout]\n" * 5000, "limit of 5000 layers"),
        ("m.cfg", LARGEST_NET + YOLO_HEAD, "limit of 2097152 boxes"),
        ("m.prototxt", caffe_files.SMALL + 'layer { type: "Split" }\n' * 5000, "limit of 5000 layers"),
        ("m.prototxt", caffe_files.SMALL.replace("dim: 45 dim: 62", "dim: 4096 dim: 4096"), "limit of 2097152 priors"),
    ],
    ids=range(7),
)
def test_a_limit_is_named(tmp_path, name, text, message):
    write_good_models(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_weights_that_no_graph_could_hold_are_not_read(tmp_path):
    with open(darknet_files.write(tmp_path), "r+b") as file:
        file.truncate(1 << 31)
    with pytest.raises(InputError, match="larger than the limit of 1984 MiB"):
        load(tmp_path / "m.weights")
