"""Prototxts, seeded caffemodels, and OpenCV's detections with them. Nothing here uses the package."""

import re

import cv2
import numpy as np

from support.oracle import box_scale, clipped
from support.seeding import kernel, rescale

#: The scale and the mean with which OpenCV normalises pixels.
VGG_PIXELS = (1, (104, 117, 123))
MOBILENET_PIXELS = (1 / 127.5, (127.5,) * 3)


def layer(kind, name, bottoms, options="", top=None):
    """Return the text of a layer. `bottoms` are separated by spaces, and the top has the layer's name by default."""
    listed = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {listed} top: "{top or name}" {options} }}\n'


def conv(name, bottom, filters, size=3, pad=1, more="", relu=True):
    """Return the text of a convolution with `more` options, and of a ReLU in its place."""
    options = f"convolution_param {{ num_output: {filters} kernel_size: {size} pad: {pad} {more} }}"
    text = layer("Convolution", name, bottom, options)
    return text + layer("ReLU", f"{name}_relu", name, top=name) if relu else text


def multibox(sources, classes):
    """Return the text of the heads, for sources of (blob, priors in a cell, options of PriorBox)."""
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
    options += "nms_param { nms_threshold: 0.45 top_k: 400 } keep_top_k: 200 confidence_threshold: 0.01"
    options = f"include {{ phase: TEST }} detection_output_param {{ {options} }}"
    return text + layer("DetectionOutput", "detection_out", "loc scores prior", options)


def vgg_ssd(side, classes=3):
    """Return the prototxt of SSD300 or SSD512, as the paper's authors deploy it."""
    text = f'input: "data"\ninput_shape {{ dim: 1 dim: 3 dim: {side} dim: {side} }}\n'
    last = "data"
    for block, (filters, conv_count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for index in range(1, conv_count + 1):
            text += conv(f"conv{block}_{index}", last, filters)
            last = f"conv{block}_{index}"
        window = "kernel_size: 2 stride: 2" if block < 5 else "kernel_size: 3 stride: 1 pad: 1"
        text += layer("Pooling", f"pool{block}", last, f"pooling_param {{ pool: MAX {window} }}")
        last = f"pool{block}"
    text += conv("conv6", last, 1024, pad=6, more="dilation: 6")
    text += conv("conv7", "conv6", 1024, size=1, pad=0)
    text += layer("Normalize", "norm4", "conv4_3", "norm_param { across_spatial: false channel_shared: false }")

    halving = {"more": "stride: 2"}
    if side == 300:
        extra_blocks = [halving, halving, {"pad": 0}, {"pad": 0}]
        sizes = (30, 60, 111, 162, 213, 264, 315)
        steps = (8, 16, 32, 64, 100, 300)
    else:
        extra_blocks = [halving, halving, halving, halving, {"size": 4}]
        sizes = (35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6)
        steps = (8, 16, 32, 64, 128, 256, 512)
    sources = ["norm4", "conv7"]
    for block, geometry in enumerate(extra_blocks, 8):
        filters = 512 if block == 8 else 256
        text += conv(f"conv{block}_1", sources[-1], filters // 2, size=1, pad=0)
        text += conv(f"conv{block}_2", f"conv{block}_1", filters, **geometry)
        sources.append(f"conv{block}_2")

    heads = []
    for level, (source, step) in enumerate(zip(sources, steps, strict=True)):
        ratios = [2, 3] if 0 < level < len(sources) - 2 else [2]
        priors = f"min_size: {sizes[level]} max_size: {sizes[level + 1]} "
        priors += "".join(f"aspect_ratio: {ratio} " for ratio in ratios)
        heads.append((source, 2 + 2 * len(ratios), f"{priors}flip: true clip: false step: {step} offset: 0.5"))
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
    """Return a length-delimited field in protobuf's wire format."""
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _blob(values):
    data = field(5, np.asarray(values, "<f4").tobytes())
    shape = field(1, b"".join(map(_varint, np.shape(values))))
    return data + field(7, shape)


def caffemodel(blobs):
    """Return a caffemodel of each layer's blobs, by the layer's name."""
    layers = []
    for name, arrays in blobs.items():
        content = field(1, name.encode()) + b"".join(field(7, _blob(array)) for array in arrays)
        layers.append(field(100, content))
    return b"".join(layers)


def _input_shape(text):
    """Return the channels, the height and the width of a prototxt's input."""
    return [int(length) for length in re.findall(r"dim: *(\d+)", text)[1:4]]


def seeded_blobs(text):
    """Return seeded blobs for each layer of a prototxt that needs them, by the layer's name."""
    random = np.random.default_rng(0)
    blobs = {}
    channel_counts = {"data": _input_shape(text)[0]}
    for body in re.split(r"(?m)^layer \{", text)[1:]:
        # Of two equal keys, the first is kept.
        options = dict(reversed(re.findall(r'(\w+): *"?([^\s"]+)', body)))
        channels = channel_counts.get(options.get("bottom"), channel_counts["data"])
        if arrays := _seeded_layer(random, options, channels):
            blobs[options["name"]] = arrays
        channel_counts[options.get("top")] = int(options.get("num_output", channels))
    return blobs


def _seeded_layer(random, options, channels):
    kind = options["type"]
    if kind == "Convolution":
        filters = int(options["num_output"])
        window = [int(options.get(key) or options["kernel_size"]) for key in ("kernel_h", "kernel_w")]
        weights = kernel(random, filters, channels // int(options.get("group", 1)), *window)
        bias = random.normal(0, 0.05, filters)
        return [weights] if options.get("bias_term") == "false" else [weights, bias]
    if kind == "BatchNorm":
        return [random.normal(0, 90, channels), random.uniform(800, 1200, channels), np.array([999.0])]
    if kind == "Scale":
        scale = random.uniform(0.8, 1.2, channels)
        bias = random.normal(0, 0.05, channels)
        return [scale, bias] if options.get("bias_term") == "true" else [scale]
    if kind == "Normalize":
        return [random.uniform(15, 25, channels if options.get("channel_shared") == "false" else 1)]
    return []


def _opencv_network(weights, bgr, pixels):
    """Return OpenCV's network with the photo at its input."""
    text = weights.with_suffix(".prototxt").read_text()
    channels, height, width = _input_shape(text)
    text = re.sub(r"confidence_threshold: [\d.]+", "confidence_threshold: 0.2", text)
    net = cv2.dnn.readNetFromCaffe(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    image = cv2.resize(bgr, (width, height))
    if channels == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    scale, mean = pixels
    net.setInput(cv2.dnn.blobFromImage(image, scale, mean=mean))
    return net


def write_seeded(folder, text, bgr, pixels=VGG_PIXELS):
    """Write m.prototxt and m.caffemodel, with heads that find some objects in the photo. Return its path and blobs."""
    path = folder / "m.caffemodel"
    blobs = seeded_blobs(text)
    path.with_suffix(".prototxt").write_text(text)
    path.write_bytes(caffemodel(blobs))
    heads = [name for name in blobs if "_mbox_" in name]
    columns = int(re.findall(r"num_classes: (\d+)", text)[0])
    for name, output in zip(heads, _opencv_network(path, bgr, pixels).forward(heads), strict=True):
        # The more priors there are, the rarer an object must be.
        background_mean = 2.2 + np.log10(output.size / columns) / 1.4
        means = 0 if name.endswith("loc") else [background_mean] + [0] * (columns - 1)
        rescale(*blobs[name], output, means, spread=1)
    path.write_bytes(caffemodel(blobs))
    return path, blobs


def opencv_detections(weights, bgr, pixels=VGG_PIXELS):
    """Return the rows that OpenCV finds."""
    # Its columns are the image, the class id from 1, the score and the box.
    rows = _opencv_network(weights, bgr, pixels).forward()[0, 0]
    return clipped(np.column_stack([rows[:, 3:] * box_scale(bgr), rows[:, 2], rows[:, 1] - 1]), bgr)


def write_as_chainer(path, blobs):
    """Write the blobs of `vgg_ssd` as ChainerCV keeps them, which is for RGB and with y before x. Return the path."""
    arrays = {"extractor/norm4/scale": blobs["norm4"][0]}
    for name in blobs:
        if name == "norm4":
            continue
        weights, bias = blobs[name]
        level, _, head = name.partition("_mbox_")
        if name == "conv1_1":
            weights = weights[:, ::-1]
        if head == "loc":
            pairs_swapped = np.arange(len(bias)) ^ 1
            weights = weights[pairs_swapped]
            bias = bias[pairs_swapped]
        link = f"multibox/{head}/{level}" if head else f"extractor/{name}"
        arrays[f"{link}/W"] = weights
        arrays[f"{link}/b"] = bias
    np.savez(path, **{name: np.asarray(values, np.float32) for name, values in arrays.items()})
    return path
