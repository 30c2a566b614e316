"""One use of each operator that the compiler lowers. Each takes a network, a feature map and its channel count."""

import numpy as np

from support.networks import Network

NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def activations(net, x, _):
    kinds = ("Relu", "Sigmoid", "Tanh", "Softplus", "HardSwish", "Exp")
    parts = [net.op(kind, x) for kind in kinds]
    parts += [net.op("LeakyRelu", x, alpha=0.2), net.op("HardSigmoid", x, alpha=0.3), net.op("Clip", x, -0.5, 0.75)]
    total = net.op("Clip", x, "", 0.25)
    for weight, part in enumerate(parts):
        total = net.op("Add", total, net.op("Mul", part, 1 / (weight + 1)))
    return total


def broadcasts(net, x, channels):
    x = net.op("Mul", net.op("Sub", net.normal(channels, 1, 1), x), net.normal(1, channels, 1, 1))
    x = net.op("Div", net.op("Add", x, net.normal(8)), net.normal(1, 1, 6, 1) ** 2 + 1)
    return net.op("Min", net.op("Max", x, net.cut(x, 1, 2), -1.0), net.normal(1, channels, 6, 8) + 2)


def split_and_concat(net, x, channels):
    first, second = net.split(x, [8, channels - 8], 1)
    top, bottom = net.split(net.op("Concat", second, first, axis=1), [2, 4], 2)
    return net.op("Concat", bottom, net.op("Relu", top), axis=-2)


def slices(net, x, channels):
    shifted = net.op("Concat", net.cut(x, 3, 99), net.cut(x, -channels, 3), axis=1)
    return net.op("Slice", shifted, [-1, 1], [-99, 7], [2, 3], [-2, 3])


def shuffle(net, x, channels):
    groups = net.op("Transpose", net.op("Reshape", x, [1, 2, channels // 2, 6, 8]), perm=[0, 2, 1, 3, 4])
    flat = net.op("Squeeze", net.op("Unsqueeze", net.op("Flatten", groups, axis=3), [1]), [1])
    return net.op("Gather", net.op("Reshape", flat, [1, -1, 6, 8]), [5, -1, 0], axis=3)


def pools(net, x, _):
    x = net.op("MaxPool", x, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
    x = net.op("MaxPool", x, kernel_shape=[3, 2], strides=[1, 1], auto_pad="SAME_LOWER")
    return net.op("MaxPool", net.op("Sub", x, 9.0), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)


def upsampling(net, x, channels):
    x = net.op("Resize", net.op("Slice", x, [0, 0], [2, 2], [2, 3]), "", np.float32([1, 1, 2, 1]), **NEAREST)
    return net.op("Resize", x, "", "", [1, channels, 4, 6])


def grouped(net, x, channels):
    x = net.conv(x, channels, channels, (3, 3), group=channels, pads=[2, 1, 2, 1], dilations=[2, 1])
    x = net.conv(
        net.op("Relu", x), channels, 2 * channels, (3, 3), group=channels, auto_pad="SAME_UPPER", strides=[2, 2]
    )
    x = net.conv(x, 2 * channels, channels, (1, 3), bias=False, group=2, pads=[0, 1, 0, 1])
    return net.op("Mul", x, net.conv(x, channels, 1))


def dense(net, x, channels):
    x = net.conv(x, channels, 70, (3, 3), pads=[1] * 4)
    x = net.op(
        "LeakyRelu", net.conv(net.op("Mul", x, net.op("Sigmoid", x)), 70, 20, (1, 3), pads=[0, 1, 0, 1]), alpha=0.1
    )
    x = net.op("Relu", net.conv(x, 20, 16, (3, 3), bias=False, pads=[2] * 4, dilations=[2, 2]))
    return net.conv(net.conv(x, 16, 8), 8, channels, (3, 3), strides=[2, 2], pads=[0, 0, 1, 1])


def residual(net, x, channels):
    y = net.conv(x, channels, channels)
    # The convolution has a second reader, so neither the batch norm nor the ReLU may go into it.
    return net.op("Add", net.op("Add", net.batch_norm(y, channels), net.op("Relu", y)), x)


def softmaxes(net, x, _):
    return net.op("Add", net.op("Softmax", net.op("Mul", x, 4.0), axis=1), net.op("Softmax", net.op("Add", x, 90.0)))


def functions(net, x, _):
    positive = net.op("Add", net.op("Pow", x, 2.0), 1.0)
    parts = [net.op(kind, x) for kind in ("Sin", "Cos", "Erf", "Mish", "Gelu")]
    parts += [net.op("Sqrt", positive), net.op("Pow", positive, 0.7), net.op("Floor", net.op("Tanh", x))]
    # The root of a negative number is NaN.
    rooted = net.op("Sqrt", net.op("Sub", net.op("Floor", net.op("Tanh", x)), -0.5))
    total = net.op("Where", net.op("IsNaN", rooted), 3.0, rooted)
    for weight, part in enumerate(parts):
        total = net.op("Add", total, net.op("Mul", part, 1 / (weight + 1)))
    return total


def reductions(net, x, channels):
    length = net.op("Expand", net.op("ReduceL2", x, [1]), [1, channels, 6, 8])
    x = net.op("Sub", net.op("Div", x, length), net.op("GlobalAveragePool", x))
    x = net.op("Add", net.op("Mul", x, net.reduce("Max", x, 2)), net.reduce("Sum", x, 3))
    x = net.op("Add", x, net.op("ReduceMean", x, [0, 1, -2], keepdims=0))
    x = net.op("LayerNormalization", x, net.normal(6, 8), net.normal(6, 8), axis=2, epsilon=0.1)
    return net.op("Add", net.op("LayerNormalization", x, net.normal(8)), net.op("Hardmax", x, axis=1))


def products(net, x, channels):
    heads = net.op("Reshape", x, [1, 2, channels // 2, 48])
    shares = net.op("Softmax", net.op("MatMul", net.op("Transpose", heads, perm=[0, 1, 3, 2]), heads))
    mixed = net.op("MatMul", net.op("MatMul", heads, shares), net.normal(3, 1, 48, 70) / 7)
    rows = net.op("Gemm", net.normal(70, 96) / 8, net.op("Reshape", mixed, [-1, 70]), transA=1, transB=1, alpha=0.5)
    rows = net.op("Gemm", rows, net.normal(channels, 3 * channels) / 6, net.normal(channels), transB=1, beta=2.0)
    return net.op("Reshape", net.op("MatMul", net.normal(48, 96) / 9, rows), [1, channels, 6, 8])


def averages(net, x, _):
    x = net.op("Pad", net.op("Pad", x, [0] * 8), [0, 0, 2, -1, 0, 0, 0, 3], 0.5)
    x = net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    return net.op("AveragePool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])


def resampling(net, x, channels):
    x = net.op("Resize", x, "", "", [1, channels, 9, 5], mode="linear")
    x = net.op("Resize", x, "", "", [1, channels, 14, 7], **NEAREST)
    x = net.op("Resize", x, "", np.float32([1, 1, 0.6, 1.5]))
    return net.op(
        "Resize", x, "", "", [1, channels, 4, 13], mode="linear", coordinate_transformation_mode="align_corners"
    )


LAYERS = (
    functions,
    reductions,
    products,
    averages,
    resampling,
    activations,
    broadcasts,
    split_and_concat,
    slices,
    shuffle,
    pools,
    upsampling,
    grouped,
    dense,
    residual,
    softmaxes,
)


def with_layer(layer):
    """A model that uses the layer with 16 channels and with 10, each once before a convolution and once at the end."""
    net = Network(opset=20)
    outputs = []
    for channels in (16, 10):
        x = net.conv(net.image, 3, channels)
        outputs += [net.conv(layer(net, x, channels), channels, 4), layer(net, x, channels)]
    return net.showing(
        *(net.op("Concat", output, output, axis=1) if index == 3 else output for index, output in enumerate(outputs))
    )
