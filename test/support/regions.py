"""Small seeded networks that use an R-CNN's operators, and the layers that follow them on a batch of regions."""

import numpy as np

from jsk_dl_perception.graph.regions import roi_align, roi_max_pool, select_proposals
from support.networks import Network


def random_boxes(random, count, side, spread=0.5):
    """Return boxes of many sizes, clipped to a square, so that some are empty and many overlap."""
    centres = random.uniform(-0.05, 1.05, (count, 2)) * side
    halves = random.uniform(0, 1, (count, 1)) ** 2 * random.uniform(0.6, 1, (count, 2)) * side * spread
    return np.hstack([centres - halves, centres + halves]).clip(0, side).astype(np.float32)


def from_frame(net, values):
    """Return constants as a tensor that depends on the frame, so that nothing computed from it is folded."""
    zero = net.op("Mul", net.op("ReduceMax", net.image, keepdims=0), 0.0)
    return net.op("Add", np.asarray(values, np.float32), zero)


def with_proposals(boxes, scores, **settings):
    """Return a model whose boxes are the proposals from these levels, and after them their factors."""
    net = Network()
    levels = [[from_frame(net, values) for values in arrays] for arrays in (boxes, scores)]
    proposals, factors = select_proposals(net, *levels, **settings)
    return net.values_as_boxes(proposals, factors)


def with_pooling():
    """Return a model whose boxes are regions that have been pooled in each way. Some reach beyond the maps."""
    net = Network(size=(32, 30))
    pyramid = [net.conv(net.image, 3, 10, strides=[stride, stride]) for stride in (1, 2, 4)]
    beyond = [[-9, -9, 5, 5], [20, 20, 45, 45], [50, 50, 60, 60], [0, 0, 28, 28], [1, 5, 9, 13]]
    boxes = from_frame(net, np.vstack([random_boxes(net.random, 7, 32), beyond]))
    scales = [1, 1 / 2, 1 / 4]
    return net.values_as_boxes(
        roi_align(net, pyramid, scales, boxes, size=3, sampling_ratio=2, canonical_size=8, canonical_scale=1 / 2),
        roi_align(net, pyramid[1:2], scales[1:2], boxes, size=2),
        roi_max_pool(net, pyramid[0], 1, boxes, size=7),
        roi_max_pool(net, pyramid[1], 1 / 2, boxes, size=2),
    )


def with_heads():
    """Return a model with an R-CNN's heads: fully connected layers, a ResNet block, and a transposed convolution."""
    net = Network(size=(16, 12))
    features = net.conv(net.image, 3, 16)
    regions = roi_align(net, [features], [1], from_frame(net, random_boxes(net.random, 12, 12)), size=4)

    def fully_connected(tensor, length, width):
        return net.op("Gemm", tensor, net.normal(width, length) / np.sqrt(length), net.normal(width), transB=1)

    def frozen_batch_norm(tensor, channels):
        factor, shift = net.normal(2, 1, channels, 1, 1)
        return net.op("Add", net.op("Mul", tensor, factor), shift)

    hidden = net.op("Relu", fully_connected(net.op("Flatten", regions), 16 * 4 * 4, 20))
    probabilities = net.op("Softmax", net.op("Gemm", net.op("Flatten", hidden), net.normal(20, 5) / 4))

    inner = net.op("Relu", frozen_batch_norm(net.conv(regions, 16, 8, strides=[2, 2]), 8))
    inner = frozen_batch_norm(net.conv(inner, 8, 24, (3, 3), pads=[1] * 4), 24)
    block = net.op("Relu", net.op("Add", inner, net.conv(regions, 16, 24, strides=[2, 2])))
    pooled = net.op("Reshape", net.op("GlobalAveragePool", block), [-1, 24])

    masks = net.op("Relu", net.op("ConvTranspose", block, net.normal(24, 8, 2, 2) / 5, net.normal(8), strides=[2, 2]))
    masks = net.op("AveragePool", net.conv(masks, 8, 8, (3, 3), group=8, pads=[1] * 4), kernel_shape=[2, 2])
    return net.values_as_boxes(probabilities, fully_connected(pooled, 24, 4), net.conv(masks, 8, 3))
