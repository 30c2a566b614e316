"""Prototxts, seeded caffemodels, and OpenCV's detections with them. Nothing here uses the package."""

import re

import cv2
import numpy as np

from support.oracle import clipped
from support.seeding import kernel, rescale

VGG_PIXELS = (1, (104, 117, 123))
MOBILENET_PIXELS = (1 / 127.5, (127.5,) * 3)


def layer(kind, name, bottoms, options="", top=None):
    listed = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {listed} top: "{top or name}" {options} }}\n'


def conv(name, bottom, filters, size=3, pad=1, more="", relu=True):
    options = f"convolution_param {{ num_output: {filters} kernel_size: {size} pad: {pad} {more} }}"
    return layer("Convolution", name, bottom, options) + layer("ReLU", f"{name}_relu", name, top=name) * relu


def multibox(sources, classes, output=""):
    """The heads, for sources of (blob, priors in a cell, options of PriorBox)."""
    text = ""
    for level, (source, count, priors) in enumerate(sources):
        for kind, columns in (("loc", 4), ("conf", classes + 1)):
            name = f"{level}_mbox_{kind}"
            text += conv(name, source, count * columns, relu=False)
            text += layer("Permute", f"{name}_perm", name, "permute_param { order: 0 order: 2 order: 3 order: 1 }")
            text += layer("Flatten", f"{name}_flat", f"{name}_perm", "flatten_param { axis: 1 }")
        variances = "variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2"
        text += layer(
            "PriorBox", f"{level}_mbox_prior_flat", f"{source} data", f"prior_box_param {{ {priors} {variances} }}"
        )
    for kind, axis in (("loc", 1), ("conf", 1), ("prior", 2)):
        parts = " ".join(f"{level}_mbox_{kind}_flat" for level in range(len(sources)))
        text += layer("Concat", kind, parts, f"concat_param {{ axis: {axis} }}")
    text += layer("Reshape", "rows", "conf", f"reshape_param {{ shape {{ dim: 0 dim: -1 dim: {classes + 1} }} }}")
    text += layer("Softmax", "shares", "rows", "softmax_param { axis: 2 }")
    text += layer("Flatten", "scores", "shares", "flatten_param { axis: 1 }")
    options = f"num_classes: {classes + 1} share_location: true background_label_id: 0 code_type: CENTER_SIZE "
    options += output or "nms_param { nms_threshold: 0.45 top_k: 400 } keep_top_k: 200 confidence_threshold: 0.01"
    options = f"include {{ phase: TEST }} detection_output_param {{ {options} }}"
    return text + layer("DetectionOutput", "detection_out", "loc scores prior", options)


def vgg_ssd(side, classes=3):
    """SSD300 or SSD512, as the paper's authors deploy it."""
    text = f'input: "data"\ninput_shape {{ dim: 1 dim: 3 dim: {side} dim: {side} }}\n'
    last = "data"
    for block, filters in enumerate((64, 128, 256, 512, 512), 1):
        for index in range(1, 3 + (block > 2)):
            text = text + conv(f"conv{block}_{index}", last, filters)
            last = f"conv{block}_{index}"
        window = "kernel_size: 2 stride: 2" if block < 5 else "kernel_size: 3 stride: 1 pad: 1"
        text = text + layer("Pooling", f"pool{block}", last, f"pooling_param {{ pool: MAX {window} }}")
        last = f"pool{block}"
    text += conv("conv6", last, 1024, 3, 6, "dilation: 6") + conv("conv7", "conv6", 1024, 1, 0)
    text += layer("Normalize", "norm4", "conv4_3", "norm_param { across_spatial: false channel_shared: false }")
    sources = ["norm4", "conv7"]
    halving = (3, 1, "stride: 2")
    for block, shape in enumerate([halving] * 2 + ([(3, 0)] * 2 if side == 300 else [halving, halving, (4, 1)]), 8):
        filters = 512 if block == 8 else 256
        text += conv(f"conv{block}_1", sources[-1], filters // 2, 1, 0)
        text += conv(f"conv{block}_2", f"conv{block}_1", filters, *shape)
        sources.append(f"conv{block}_2")
    sizes = (30, 60, 111, 162, 213, 264, 315) if side == 300 else (35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6)
    steps = (8, 16, 32, 64, 100, 300) if side == 300 else (8, 16, 32, 64, 128, 256, 512)
    heads = []
    for level, (source, step) in enumerate(zip(sources, steps, strict=True)):
        wide = 0 < level < len(sources) - 2
        priors = f"min_size: {sizes[level]} max_size: {sizes[level + 1]} aspect_ratio: 2 {'aspect_ratio: 3' * wide}"
        heads.append((source, 4 + 2 * wide, f"{priors} flip: true clip: false step: {step} offset: 0.5"))
    return text + multibox(heads, classes)


# Each kind of layer once, and the options that the well-known networks leave alone.
SMALL = "".join(
    [
        layer("Input", "data", "", "input_param { shape { dim: 1 dim: 3 dim: 45 dim: 62 } }"),
        conv("stem", "data", 8, more="bias_term: false", relu=False),
        layer("BatchNorm", "norm", "stem", "batch_norm_param { eps: 0.001 }", top="stem"),
        layer("Scale", "scale", "stem", "scale_param { bias_term: true }", top="stem"),
        layer("ReLU", "leaky", "stem", "relu_param { negative_slope: 0.1 }", top="stem"),
        layer("Pooling", "pool", "stem", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"),
        conv("each", "pool", 8, more="group: 8", relu=False),
        layer("ReLU6", "capped", "each"),
        layer("Eltwise", "sum", "capped pool", "eltwise_param { operation: SUM coeff: 0.5 coeff: -1 }"),
        layer("Dropout", "drop", "sum", "dropout_param { dropout_ratio: 0.5 }"),
        layer(
            "Convolution",
            "wide",
            "drop",
            "convolution_param { num_output: 8 kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 1 }",
        ),
        layer("Sigmoid", "gate", "wide"),
        layer("Eltwise", "gated", "gate drop", "eltwise_param { operation: PROD }"),
        layer("Pooling", "mean", "gated", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
        layer("Normalize", "unit", "mean", "norm_param { across_spatial: true channel_shared: true }"),
        multibox(
            [
                ("gated", 2, "min_size: 6 aspect_ratio: 2 flip: false clip: true"),
                (
                    "unit",
                    8,
                    "min_size: 9 min_size: 14 max_size: 12 max_size: 20 aspect_ratio: 3 clip: false offset: 0.25",
                ),
            ],
            classes=2,
        ),
    ]
)


def _varint(value):
    return bytes([value & 127 | 128]) + _varint(value >> 7) if value > 127 else bytes([value])


def field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def blob(values):
    return field(5, np.asarray(values, "<f4").tobytes()) + field(7, field(1, b"".join(map(_varint, np.shape(values)))))


def caffemodel(blobs):
    layers = (field(1, name.encode()) + b"".join(field(7, blob(each)) for each in its) for name, its in blobs.items())
    return b"".join(field(100, each) for each in layers)


def seeded_blobs(text):
    random = np.random.default_rng(0)
    blobs = {}
    depths = {"data": int(re.findall(r"dim: *(\d+)", text)[1])}
    for body in re.split(r"(?m)^layer \{", text)[1:]:

        def value(key, default=None, body=body):
            return next(iter(re.findall(rf'\b{key}: *"?([^\s"]+)', body)), default)

        kind = value("type")
        name = value("name")
        depth = depths.get(value("bottom"), depths["data"])
        if kind == "Convolution":
            filters = int(value("num_output"))
            sides = [int(value(f"kernel_{a}", value("kernel_size"))) for a in "hw"]
            weights = kernel(random, filters, depth // int(value("group", 1)), *sides)
            blobs[name] = [weights, random.normal(0, 0.05, filters)][: 1 + (value("bias_term") != "false")]
            depth = filters
        elif kind == "BatchNorm":
            blobs[name] = [random.normal(0, 90, depth), random.uniform(800, 1200, depth), np.array([999.0])]
        elif kind == "Scale":
            blobs[name] = [random.uniform(0.8, 1.2, depth), random.normal(0, 0.05, depth)][
                : 1 + (value("bias_term") == "true")
            ]
        elif kind == "Normalize":
            blobs[name] = [random.uniform(15, 25, depth if value("channel_shared") == "false" else 1)]
        depths[value("top")] = depth
    return blobs


def _network(weights, bgr, pixels):
    text = weights.with_suffix(".prototxt").read_text()
    depth, height, width = map(int, re.findall(r"dim: *(\d+)", text)[1:4])
    text = re.sub(r"confidence_threshold: [\d.]+", "confidence_threshold: 0.2", text)
    net = cv2.dnn.readNetFromCaffe(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    small = cv2.resize(bgr, (width, height))
    net.setInput(
        cv2.dnn.blobFromImage(
            small if depth == 3 else cv2.cvtColor(small, cv2.COLOR_BGR2GRAY), pixels[0], mean=pixels[1]
        )
    )
    return net


def write_seeded(folder, text, bgr, pixels=VGG_PIXELS):
    """Write m.prototxt and m.caffemodel, with heads that find some objects in the photo. Gives the blobs too."""
    path = folder / "m.caffemodel"
    blobs = seeded_blobs(text)
    path.with_suffix(".prototxt").write_text(text)
    path.write_bytes(caffemodel(blobs))
    heads = [name for name in blobs if "_mbox_" in name]
    columns = int(re.findall(r"num_classes: (\d+)", text)[0])
    for name, output in zip(heads, _network(path, bgr, pixels).forward(heads), strict=True):
        background = 2.2 + np.log10(output.size / columns) / 1.4
        rescale(*blobs[name], output, 0 if name.endswith("loc") else [background, *[0] * (columns - 1)], 1)
    path.write_bytes(caffemodel(blobs))
    return path, blobs


def opencv_detections(weights, bgr, pixels=VGG_PIXELS):
    rows = _network(weights, bgr, pixels).forward()[0, 0]
    return clipped(np.column_stack([rows[:, 3:] * (bgr.shape[1::-1] * 2), rows[:, 2], rows[:, 1] - 1]), bgr)


def write_as_chainer(path, blobs):
    """The weights of `vgg_ssd` as ChainerCV keeps them: RGB, and y before x."""
    arrays = {"extractor/norm4/scale": blobs["norm4"][0]}
    for name, parts in blobs.items():
        level, _, kind = name.partition("_mbox_")
        for key, values in zip("Wb", parts * (name != "norm4"), strict=False):
            values = values[np.arange(len(values)) ^ 1] if kind == "loc" else values
            values = values[:, ::-1] if (name, key) == ("conv1_1", "W") else values
            arrays[f"multibox/{kind}/{level}/{key}" if kind else f"extractor/{name}/{key}"] = values
    np.savez(path, **{name: np.asarray(values, np.float32) for name, values in arrays.items()})
    return path
