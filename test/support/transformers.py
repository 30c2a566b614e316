"""Small networks with a transformer's layers, in the forms that exporters write them."""

import numpy as np
from onnx import TensorProto, helper

from support.networks import Network

WIDTH = 48


def tokens(net):
    """Return a feature map of the image, and its pixels as a sequence [1, height * width, WIDTH]."""
    features = net.conv(net.image, 3, WIDTH)
    return features, net.op("Transpose", net.op("Reshape", features, [1, WIDTH, -1]), perm=[0, 2, 1])


def linear(net, x, depth, columns):
    return net.op("Add", net.normal(columns), net.op("MatMul", x, net.normal(depth, columns) / np.sqrt(depth)))


def heads_of(net, x, count, perm=(0, 2, 1, 3)):
    return net.op("Transpose", net.op("Reshape", x, [1, 0, count, -1]), perm=perm)


def merge_heads(net, x):
    return net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1, 3]), [1, 0, -1])


def top_k(net, x, count, **attributes):
    names = [f"{x}/{len(net.nodes)}/{output}" for output in ("values", "indices")]
    net.nodes.append(helper.make_node("TopK", [x, net.constant([count])], names, **attributes))
    return names


def decomposed_layer_norm(net, x):
    last_axis = ([], {"axes": [-1]}) if net.opset < 18 else ([[-1]], {})

    def mean(tensor):
        return net.op("ReduceMean", tensor, *last_axis[0], **last_axis[1])

    centred = net.op("Sub", x, mean(x))
    spread = net.op("Sqrt", net.op("Add", mean(net.op("Pow", centred, 2.0)), 0.1))
    return net.op("Add", net.op("Mul", net.op("Div", centred, spread), net.normal(WIDTH)), net.normal(WIDTH))


def pytorch_attention(net, x, memory, mask):
    """Add `scaled_dot_product_attention` as PyTorch exports it, with two heads of 24."""
    queries = net.op("Mul", heads_of(net, linear(net, x, WIDTH, WIDTH), 2), 0.45)
    keys = net.op("Mul", heads_of(net, linear(net, memory, WIDTH, WIDTH), 2, perm=(0, 2, 3, 1)), 0.45)
    weights = net.op("Softmax", net.op("Add", net.op("MatMul", queries, keys), mask), axis=-1)
    weights = net.op("Where", net.op("IsNaN", weights), 0.0, weights)
    return merge_heads(net, net.op("MatMul", weights, heads_of(net, linear(net, memory, WIDTH, WIDTH), 2)))


def yolo_attention(net, features):
    """Add YOLO11's attention on a feature map: keys of 8 and values of 16 channels, which come before the pixels."""
    joined = net.op("Reshape", net.conv(features, WIDTH, 64), [1, 2, 32, -1])
    queries, keys, values = net.split(joined, [8, 8, 16], 2)
    logits = net.op("Div", net.op("MatMul", net.op("Transpose", queries, perm=[0, 1, 3, 2]), keys), 3.0)
    return net.op("MatMul", values, net.op("Transpose", net.op("Softmax", logits, axis=-1), perm=[0, 1, 3, 2]))


def deformable_attention(net, x, features):
    """Add RT-DETR's cross attention: each of two heads sums three samples from each of two maps."""
    offsets = net.op("Mul", net.op("Reshape", linear(net, x, WIDTH, 24), [-1, 2, 6, 2]), 0.1)
    grids = net.split(net.op("Transpose", offsets, perm=[1, 0, 2, 3]), [3, 3], 2)
    maps = net.op("Reshape", features, [2, WIDTH // 2, 0, 0])
    levels = (maps, net.slice(maps, 1, 4, axis=2))
    samples = net.op("Concat", *(net.op("GridSample", *pair) for pair in zip(levels, grids, strict=True)), axis=-1)
    weights = net.op("Softmax", net.op("Reshape", linear(net, x, WIDTH, 12), [1, -1, 2, 6]), axis=-1)
    sums = net.reduce("Sum", net.op("Mul", samples, net.op("Transpose", weights, perm=[2, 0, 1, 3])), -1, keep=False)
    return linear(net, net.op("Transpose", net.op("Reshape", sums, [1, WIDTH, -1]), perm=[0, 2, 1]), WIDTH, WIDTH)


def with_transformer(opset=17, size=(10, 7)):
    """Return a model with a decoder layer. By default its 70 keys fill one slab of the attention kernel and a bit."""
    net = Network(opset, size=size)
    features, memory = tokens(net)
    x = net.slice(memory, 3, 69)
    # One query sees no key at all, and another none in the first slab.
    mask = net.normal(66, size[0] * size[1])
    mask[1] = mask[2, :64] = -np.inf
    x = net.op("Add", x, linear(net, pytorch_attention(net, x, memory, mask), WIDTH, WIDTH))
    # A residual stream in FP16 would lose the small values beside this.
    x = decomposed_layer_norm(net, net.op("Add", x, 100.0))
    x = net.op("Add", x, deformable_attention(net, x, features))
    x = decomposed_layer_norm(net, x) if opset < 17 else net.op("LayerNormalization", x, net.normal(WIDTH))
    hidden = net.op("Gemm", net.op("Reshape", x, [-1, WIDTH]), net.normal(20, WIDTH) / 7, net.normal(20), transB=1)
    hidden = net.op("Relu", net.op("Reshape", hidden, [1, -1, 20]))
    return net.values_as_boxes(x, linear(net, hidden, 20, 4), yolo_attention(net, features))


def with_fused_operators():
    """Return a model with opset 23's Attention, and with Einsum as OWL-ViT and YOLO-World have it."""
    net = Network(23)
    features, x = tokens(net)
    keys = linear(net, x, WIDTH, WIDTH)
    is_seen = net.random.random((48, 48)) < 0.8
    merged = net.op("Attention", x, keys, x, is_seen, q_num_heads=3, kv_num_heads=3)
    split = net.op("Attention", *[heads_of(net, keys, 2)] * 3, net.normal(1, 1, 48, 48), scale=0.1)
    similarity = net.op("Einsum", net.op("Gelu", x, approximate="tanh"), keys, equation="...pd,...qd->...pq")
    guided = net.op("Einsum", features, net.normal(1, 4, WIDTH), equation="bchw,bkc->bkhw")
    return net.values_as_boxes(merged, split, net.op("Mul", similarity, 0.1), net.op("Mul", guided, 0.2))


def with_selection():
    """Return a model that ranks whole numbers with many ties, does arithmetic on the indices, and gathers by them."""
    net = Network(20, size=(20, 14))
    # The pixels themselves are the same on every engine, so no tie depends on rounding.
    scores = net.op("Round", net.op("Mul", net.image, 4.0))
    long_rows = net.op(
        "Reshape",
        net.op("Concat", net.op("Tile", scores, [1, 2, 1, 1]), net.op("Neg", scores), scores, axis=1),
        [2, -1],
    )
    values, indices = top_k(net, long_rows, 200)
    smallest = top_k(net, net.op("Slice", scores, [0, 0], [1, 2], [1, 3]), 6, axis=2, largest=0)
    shifted = net.op("Sub", indices, 840)
    rows = net.op("Div", shifted, 60)
    # PyTorch's newer exporter divides integers as floats.
    floored = net.op("Cast", net.op("Floor", net.op("Div", net.to_float(shifted), 7.0)), to=TensorProto.INT64)
    columns = net.op("Mod", shifted, 20)
    remainders = net.op("Sub", shifted, net.op("Mul", floored, 7))
    pairs = net.op("Concat", *(net.op("Unsqueeze", each, [-1]) for each in (rows, columns)), axis=-1)
    maps = net.slice(net.op("Squeeze", net.image, [0]), 0, 2, axis=0)
    gathered = [
        net.op("Gather", net.image, net.op("Add", net.op("Mul", remainders, 2), 1), axis=3),
        net.op("GatherND", maps, pairs, batch_dims=1),
        net.op("GatherND", net.op("Transpose", maps, perm=[1, 2, 0]), pairs),
    ]
    gathered[0] = net.op("Slice", gathered[0], [0, 0], [1, 1], [1, 2])
    integers = [net.op("Div", net.to_float(each), 100.0) for each in (indices, smallest[1], rows, columns)]
    integers.append(net.to_float(net.op("Mod", shifted, 7, fmod=1)))
    totals = [net.reduce("Max", gathered[1], -1), net.op("Div", net.reduce("Sum", gathered[1], -1), 100.0)]
    return net.values_as_boxes(
        *totals, values, smallest[0], *integers, net.op("Sum", gathered[1], 1.0), *gathered, *grid_samples(net)
    )


def grid_samples(net):
    """Yield each form of GridSample that is lowered, at points inside, on the border and outside."""
    grid = net.normal(1, 3, 8, 2)
    grid[0, 0, :3] = [[-1, 1], [1.02, -1.02], [1e6, 0]]
    for mode in ("linear", "nearest"):
        for padding in ("zeros", "border"):
            for aligned in (0, 1):
                yield net.op("GridSample", net.image, grid, mode=mode, padding_mode=padding, align_corners=aligned)


def with_spoilt_values():
    """Return a model in which a white pixel makes NaN: in the first row of a score, in the second of a sampling
    location, in the third of an index, and in the fourth of a key. Each is one among many that are sound.
    """
    net = Network(size=(4, 4), mean=(0, 0, 0), std=(1, 1, 1))
    spoilt = net.op("Sqrt", net.op("Sub", 254.0, net.slice(net.image, 0, 1)))
    scores, locations, indices, keys = (net.op("Reshape", row, [4]) for row in net.split(spoilt, [1] * 4, 2))
    sound = net.normal(1, 1, 4, 4)
    attended = net.op(
        "Softmax", net.op("MatMul", net.normal(4, 8), net.op("Mul", keys, net.normal(8, 1) / 16)), axis=-1
    )
    results = [
        top_k(net, scores, 1, largest=0)[0],
        net.op("GridSample", sound, net.op("Reshape", locations, [1, 1, 2, 2]), mode="nearest"),
        net.op("Gather", net.normal(20), net.op("Cast", indices, to=TensorProto.INT64)),
        net.op("MatMul", attended, net.normal(4, 8)),
    ]
    flat = net.op("Concat", *(net.op("Reshape", each, [-1]) for each in results), [0.0], axis=0)
    return net.values_as_boxes(flat)
