"""Seeded .weights for any cfg, and OpenCV's detections with them. Nothing here uses the package."""

import re
import struct

import cv2
import numpy as np

from support.oracle import box_scale, clipped, corners_of
from support.seeding import kernel, rescale

NEW_HEADER = struct.pack("<3iq", 0, 2, 0, 99)
OLD_HEADER = struct.pack("<4i", 0, 1, 0, 99)
HEAD = "[convolutional]\nfilters=14\nsize=1\nactivation=linear\n[yolo]\nanchors=4,6, 9,7, 20,12\nclasses=2\nnum=3\n"
#: Each of the plain kinds of layer, and two heads.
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


def conv(filters, activation, size=3, stride=1):
    """Return the section of a convolution with batch norm."""
    shape = f"filters={filters}\nsize={size}\nstride={stride}\npad=1"
    return f"[convolutional]\nbatch_normalize=1\n{shape}\nactivation={activation}\n"


def cfg(*layers, net="channels=3", head="[yolo]\nmask=0,1\nanchors=14,20, 30,22", last="linear"):
    """Return a cfg with these layers between a first convolution and a head. `last` is the head's activation."""
    ending = f"[convolutional]\nfilters=14\nsize=1\nstride=1\nactivation={last}\n{head}\nclasses=2\nnum=2\n"
    return f"[net]\nwidth=96\nheight=64\n{net}\n{conv(16, 'leaky', stride=2)}{''.join(layers)}{ending}"


REGION = "[region]\nanchors=1.5,2, 4,3\nsoftmax=1\ncoords=4\nbias_match=1\nthresh=.6"
#: A small cfg for each feature that CFG lacks.
SMALL = {
    "reorg": cfg(
        conv(8, "leaky"),
        "[reorg]\nstride=2\n",
        "[route]\nlayers=0\n[maxpool]\nsize=2\nstride=2\n[route]\nlayers=-1,-3\n",
        head=REGION,
    ),
    "swish": cfg(conv(16, "swish"), conv(16, "tanh"), conv(16, "relu")),
    "mish": cfg(conv(16, "mish"), "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"),
    "new_coords": cfg(last="logistic", head="[yolo]\nmask=0,1\nanchors=14,20, 30,22\nnew_coords=1\nscale_x_y=2"),
    "letter_box": cfg(net="channels=3\nletter_box=1").replace("height=64", "height=96"),
    "grey": cfg(net="channels=1"),
    "uneven-shortcuts": cfg(
        conv(8, "leaky"),
        "[shortcut]\nfrom=0\nactivation=leaky\n",
        conv(24, "leaky"),
        "[shortcut]\nfrom=0\nactivation=linear\n",
    ),
    "attention": cfg(
        "[avgpool]\n", conv(16, "logistic", 1), "[scale_channels]\nfrom=-3\n", conv(16, "logistic"), "[sam]\nfrom=-2\n"
    ),
}


def write(folder, cfg=CFG, header=NEW_HEADER, surplus=0):
    """Write m.cfg, and m.weights for CFG with `surplus` numbers too many. Return the path of the weights."""
    random = np.random.default_rng(0)
    # The first layer's bias, scale and mean, and then its variance, which must be above 0.
    batch_norm = np.concatenate([random.normal(0, 0.5, 3 * 8), random.uniform(0.5, 2, 8)])
    counts = {"first kernel": 8 * 27, "depthwise": 8 + 8 * 9, "first head": 14 + 14 * 8, "second head": 14 + 14 * 16}
    rest = random.normal(0, 0.25, sum(counts.values()) + surplus)
    (folder / "m.weights").write_bytes(header + np.concatenate([batch_norm, rest]).astype("<f4").tobytes())
    (folder / "m.cfg").write_bytes(cfg.encode())
    return str(folder / "m.weights")


def sections(text):
    """Return the kind and the options of each section of a cfg."""
    _, *parts = re.split(r"^\[(\w+)\]", re.sub(r"#.*|[ \r]", "", text), flags=re.MULTILINE)
    return [(kind, dict(re.findall(r"(\w+)=(.*)", body))) for kind, body in zip(parts[::2], parts[1::2], strict=True)]


def seeded_layers(text):
    """Return, by each convolution's index: its bias, its three statistics if it has them, and its kernel."""
    random = np.random.default_rng(0)
    (_, net), *layers = sections(text)
    channel_counts = []
    arrays = {}
    for index, (kind, options) in enumerate(layers):
        channels = channel_counts[-1] if channel_counts else int(net["channels"])
        groups = int(options.get("groups", 1))
        if kind == "convolutional":
            next_kind, _ = layers[index + 1]
            arrays[index] = _seeded_convolution(random, options, channels // groups, next_kind == "shortcut")
            channels = int(options["filters"])
        elif kind == "route":
            channels = sum(channel_counts[int(each)] for each in options["layers"].split(",")) // groups
        elif kind == "reorg":
            channels *= int(options["stride"]) ** 2
        channel_counts.append(channels)
    return arrays


def _seeded_convolution(random, options, channels, is_residual):
    filters = int(options["filters"])
    size = int(options["size"])
    gain = 1 if options["activation"] == "linear" else 2
    # A residual branch is kept weak, or the sum would grow with every block.
    if is_residual:
        gain = 0.2
    scale = random.uniform(0.8, 1.2, filters)
    mean = random.uniform(-0.1, 0.1, filters)
    variance = random.uniform(0.8, 1.2, filters)
    weights = kernel(random, filters, channels, size, size, gain=gain)
    bias = random.normal(0, 0.05, filters)
    return [bias, scale, mean, variance, weights] if int(options.get("batch_normalize", 0)) else [bias, weights]


def save_weights(path, layers, header):
    """Write the result of `seeded_layers` as a .weights file."""
    with path.open("wb") as file:
        file.write(header)
        for arrays in layers.values():
            file.writelines(np.asarray(array, "<f4").tobytes() for array in arrays)


def _opencv_network(text, weights, bgr):
    """Return OpenCV's network with the photo at its input, and the photo's origin and extent in that, from 0 to 1."""
    (_, options), *_ = sections(text)
    size = np.array([int(options["width"]), int(options["height"])])
    resized = size
    if options.get("letter_box") == "1":
        resized = np.round(np.array(bgr.shape[1::-1]) * size.min() / max(bgr.shape[:2])).astype(int)
    offset = (size - resized) // 2
    left, top = offset
    canvas = np.full((*size[::-1], 3), 127, np.uint8)
    canvas[top : top + resized[1], left : left + resized[0]] = cv2.resize(bgr, resized)
    pixels = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY if options["channels"] == "1" else cv2.COLOR_BGR2RGB)
    # OpenCV zeroes the scores under `thresh`.
    text = re.sub(r"(?m)^thresh *=.*", "", text)
    text = re.sub(r"\[(yolo|region)\]", r"[\1]\nthresh=0.001", text)
    net = cv2.dnn.readNetFromDarknet(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    net.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    return net, offset / size, resized / size


def write_seeded(folder, text, bgr, header=NEW_HEADER):
    """Write m.cfg and m.weights, with heads that find some objects in the photo. Return the path of the weights."""
    path = folder / "m.weights"
    layers = seeded_layers(text)
    path.with_suffix(".cfg").write_text(text)
    save_weights(path, layers, header)
    # By the index of the convolution before each head.
    heads = {
        index - 1: options for index, (kind, options) in enumerate(sections(text)[1:]) if kind in ("yolo", "region")
    }
    with_raw_heads = re.sub(r"logistic(?=\s+\[yolo\])", "linear", re.sub("#.*", "", text))
    net, _, _ = _opencv_network(with_raw_heads, path, bgr)
    for (index, options), output in zip(heads.items(), net.forward([f"conv_{index}" for index in heads]), strict=True):
        classes = int(options["classes"])
        # The more candidates there are, the rarer an object must be.
        objectness_mean = -1 if output.size < 80_000 else -3
        class_mean = -1 if classes < 9 else -3
        means = [0, 0, 0, 0, objectness_mean] + [class_mean] * classes
        spreads = [1, 1, 0.3, 0.3, 1.2] + [1.2] * classes
        bias, *_, weights = layers[index]
        rescale(weights, bias, output, means, spreads)
    save_weights(path, layers, header)
    return path


def opencv_candidates(weights, bgr, least=0.2):
    """Return a row for each class of each of OpenCV's boxes that scores above `least`."""
    net, origin, extent = _opencv_network(weights.with_suffix(".cfg").read_text(), weights, bgr)
    predictions = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
    rows, class_ids = np.nonzero(predictions[:, 5:] > least)
    centres = (predictions[rows, :2] - origin) / extent
    sizes = predictions[rows, 2:4] / extent
    boxes = corners_of(centres, sizes) * box_scale(bgr)
    return clipped(np.column_stack([boxes, predictions[rows, 5 + class_ids], class_ids]), bgr)
