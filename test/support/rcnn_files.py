"""Small seeded R-CNNs: an export with the stages of torchvision's, and Chainer's snapshots with narrow layers."""

import numpy as np
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from support.seeding import kernel

CLASSES = 2
WIDTH = 8
EXPORT_SIZE = (128, 96)
RESIZED = (96, 64)


class _Export:
    """Writes a Mask R-CNN with two levels whose shapes depend on the frame, as those of torchvision's export do."""

    def __init__(self, half_pixel):
        self.builder = Builder()
        self.op = self.builder.op
        self.random = np.random.default_rng(0)
        self.shift = "half_pixel" if half_pixel else "output_half_pixel"

    def conv(self, x, inputs, outputs, side=1, gain=2.0):
        return self.op("Conv", x, kernel(self.random, outputs, inputs, side, side, gain=gain), strides=[side] * 2)

    def linear(self, x, inputs, outputs, gain):
        return self.op("Gemm", x, kernel(self.random, outputs, inputs, gain=gain), np.zeros(outputs), transB=1)

    def sides(self, boxes):
        return [self.op("Sub", *(self.op("Gather", boxes, i, axis=1) for i in (axis + 2, axis))) for axis in (0, 1)]

    def decode(self, references, deltas, weights):
        """Return the boxes [N, K, 4] for deltas [N, K, 4]."""
        op = self.op
        dx, dy, dw, dh = (op("Div", self.builder.slice(deltas, i, i + 1, axis=2), w) for i, w in enumerate(weights))
        corners = []
        for axis, (side, shift, growth) in enumerate(zip(self.sides(references), (dx, dy), (dw, dh), strict=True)):
            side = op("Reshape", side, [-1, 1, 1])
            near = op("Reshape", op("Gather", references, axis, axis=1), [-1, 1, 1])
            centre = op("Add", near, op("Mul", side, op("Add", shift, 0.5)))
            half = op("Mul", op("Mul", side, 0.5), op("Exp", op("Min", growth, np.log(1000 / 16))))
            corners.append((op("Sub", centre, half), op("Add", centre, half)))
        (x1, x2), (y1, y2) = corners
        return op("Concat", x1, y1, x2, y2, axis=2)

    def where(self, flags):
        return self.op("Reshape", self.op("NonZero", flags), [-1])

    def select(self, boxes, scores, groups, min_side, min_score, nms_thresh, limit):
        """Return the boxes, scores and groups that pass the filters, and NMS within each group."""
        op = self.op
        boxes = op("Min", op("Max", boxes, 0.0), np.float32(RESIZED * 2))
        is_large = op("And", *(op("GreaterOrEqual", side, min_side) for side in self.sides(boxes)))
        rows = self.where(op("And", is_large, op("Greater", scores, min_score)))
        boxes, scores, groups = (op("Gather", values, rows) for values in (boxes, scores, groups))
        apart = op("Add", boxes, op("Reshape", op("Mul", self.builder.to_float(groups), 200.0), [-1, 1]))
        batch = op("Reshape", apart, [1, -1, 4]), op("Reshape", scores, [1, 1, -1])
        kept = op("Gather", op("NonMaxSuppression", *batch, [1 << 40], [nms_thresh]), 2, axis=1)
        kept = self.builder.slice(kept, 0, limit, axis=0)
        return [op("Gather", values, kept) for values in (boxes, scores, groups)]

    def propose(self, maps):
        op = self.op
        anchors, deltas, logits, best, levels = [], [], [], [], []
        for level, (stride, features) in enumerate(maps.items()):
            cells = np.array([(x, y) for y, x in np.ndindex(RESIZED[1] // stride, RESIZED[0] // stride)]) * stride
            deltas.append(op("Transpose", self.conv(features, WIDTH, 4, gain=0.1), perm=(0, 2, 3, 1)))
            logits.append(op("Reshape", self.conv(features, WIDTH, 1), [-1]))
            anchors.append(np.hstack([cells - 2.0 * stride, cells + 2.0 * stride]))
            levels.append(np.full(len(cells), level))
        deltas = op("Concat", *(op("Reshape", each, [-1, 1, 4]) for each in deltas), axis=0)
        boxes = op("Reshape", self.decode(np.vstack(anchors), deltas, [1.0] * 4), [-1, 4])
        for level_logits, start in zip(logits, (0, len(anchors[0])), strict=True):
            rows = f"{op('TopK', level_logits, [20])}_rows"
            self.builder.nodes[-1].output.append(rows)
            best.append(op("Add", rows, start))
        best = op("Concat", *best, axis=0)
        scores = op("Sigmoid", op("Gather", op("Concat", *logits, axis=0), best))
        return self.select(op("Gather", boxes, best), scores, op("Gather", np.hstack(levels), best), 1.0, 0.3, 0.6, 30)

    def pool(self, maps, boxes, size):
        op = self.op
        octaves = op("Div", op("Log", op("Div", op("Sqrt", op("Mul", *self.sides(boxes))), 36.0)), np.log(2))
        levels = op("Clip", op("Floor", op("Add", octaves, 4.0)), 3.0, 4.0)
        shape = op("Concat", op("Shape", levels), [WIDTH, size, size], axis=0)
        pooled = op("Expand", 0.0, shape)
        for stride, features in maps.items():
            rows = self.where(op("Equal", levels, np.log2(stride)))
            settings = {"output_height": size, "output_width": size, "coordinate_transformation_mode": self.shift}
            regions = op("Gather", boxes, rows), op("Mul", rows, 0)
            part = op("RoiAlign", features, *regions, spatial_scale=1 / stride, sampling_ratio=2, **settings)
            indices = op("Expand", op("Reshape", rows, [-1, 1, 1, 1]), op("Shape", part))
            pooled = op("ScatterElements", pooled, indices, part)
        return pooled


def export(head="masks", half_pixel=False):
    """Return an export with the `head` masks, keypoints or None. torchvision pools without `half_pixel`.

    Its outputs are boxes, labels, scores and, with a head, each box's [classes + 1, 8, 8].
    """
    writer = _Export(half_pixel)
    op = writer.op
    image = op("Resize", op("Div", op("Sub", "image", 0.5), 0.2), "", "", [1, 3, *RESIZED[::-1]], mode="linear")
    fine = writer.conv(image, 3, WIDTH, side=8)
    maps = {8: fine, 16: writer.conv(op("Relu", fine), WIDTH, WIDTH, side=2)}
    proposals, _, _ = writer.propose(maps)

    hidden = op("Relu", writer.linear(op("Flatten", writer.pool(maps, proposals, 3)), WIDTH * 9, 16, gain=2))
    scores = op("Softmax", writer.linear(hidden, 16, 1 + CLASSES, gain=2), axis=1)
    deltas = op("Reshape", writer.linear(hidden, 16, 4 * (1 + CLASSES), gain=1), [-1, 1 + CLASSES, 4])
    boxes = writer.decode(proposals, deltas, [9.0, 8.0, 5.0, 4.0])
    labels = op("Expand", np.arange(1 + CLASSES), op("Shape", scores))
    boxes, scores, labels = (writer.builder.slice(values, 1, 1 + CLASSES) for values in (boxes, scores, labels))
    rows = op("Reshape", boxes, [-1, 4]), op("Reshape", scores, [-1]), op("Reshape", labels, [-1])
    boxes, scores, labels = writer.select(*rows, min_side=0.01, min_score=0.15, nms_thresh=0.4, limit=12)

    outputs = [op("Mul", boxes, np.divide(EXPORT_SIZE * 2, RESIZED * 2)), labels, scores]
    if head:
        logits = writer.conv(writer.pool(maps, boxes, 8), WIDTH, 1 + CLASSES)
        outputs.append(op("Sigmoid", logits) if head == "masks" else logits)
    types = [TensorProto.INT64 if name == labels else TensorProto.FLOAT for name in outputs]
    return writer.builder.finish(
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, *EXPORT_SIZE[::-1]])],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in zip(outputs, types, strict=True)],
    )


class _Snapshot(dict):
    """Seeded arrays by their names."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def layer(self, name, outputs=WIDTH, inputs=WIDTH, side=1, gain=2.0):
        """Add a convolution, or with no `side` a fully connected layer."""
        shape = (outputs, inputs, side, side) if side else (outputs, inputs)
        self[f"{name}/W"] = kernel(self.random, *shape, gain=gain / 60**2 if inputs == 3 else gain)
        self[f"{name}/b"] = np.zeros(outputs, np.float32)

    def conv_norm(self, conv, norm, keys, inputs=WIDTH, side=1):
        self.layer(conv, inputs=inputs, side=side, gain=1)
        del self[f"{conv}/b"]
        for key in keys:
            self[f"{norm}/{key}"] = np.full(WIDTH, key in ("W", "gamma", "avg_var"), np.float32)

    def stage(self, path, names, keys):
        for block, layer_count in (("a", 4), ("b1", 3), ("b2", 3)):
            for (conv, norm), side in zip(names[:layer_count], (1, 3, 1, 1), strict=False):
                self.conv_norm(f"{path}/{block}/{conv}", f"{path}/{block}/{norm}", keys, side=side)

    def last_layers(self, names, anchors, logits_per_anchor=1):
        hidden, rpn_deltas, rpn_logits, deltas, logits = names
        self.layer(hidden, side=3)
        self.layer(rpn_deltas, 4 * anchors, gain=0.001)
        self.layer(rpn_logits, logits_per_anchor * anchors)
        self.layer(deltas, 4 * (1 + CLASSES), side=0, gain=0.01)
        self.layer(logits, 1 + CLASSES, side=0, gain=0.01)


def snapshot(head, anchors=None):
    """Return the arrays of the Chainer network that has this `head`. Both ResNets have masks."""
    arrays = _Snapshot()
    last_layers = ("rpn/conv1", "rpn/loc", "rpn/score", "head/cls_loc", "head/score")
    if head == "chainercv_faster_rcnn":
        for block, conv_count in enumerate((2, 2, 3, 3, 3), 1):
            for index in range(1, conv_count + 1):
                arrays.layer(f"extractor/conv{block}_{index}/conv", inputs=WIDTH if arrays else 3, side=3)
        arrays.layer("head/fc6", inputs=WIDTH * 49, side=0)
        arrays.layer("head/fc7", side=0)
        arrays.last_layers(last_layers, anchors or 9, logits_per_anchor=2)
    elif head == "chainer_mask_rcnn":
        arrays.conv_norm("extractor/conv1", "extractor/bn1", "Wb", inputs=3, side=7)
        for path in ("extractor/res2", "extractor/res3", "extractor/res4", "head/res5"):
            arrays.stage(path, [(f"conv{number}", f"bn{number}") for number in range(1, 5)], "Wb")
        arrays.layer("head/deconv6", side=2)
        arrays.layer("head/mask", CLASSES)
        arrays.last_layers(last_layers, anchors or 12)
    else:
        keys = ("gamma", "beta", "avg_mean", "avg_var")
        names = [(f"{name}/conv", f"{name}/bn") for name in ("conv1", "conv2", "conv3", "residual_conv")]
        arrays.conv_norm("extractor/base/conv1/conv", "extractor/base/conv1/bn", keys, inputs=3, side=7)
        for level in range(4):
            arrays.stage(f"extractor/base/res{level + 2}", names, keys)
            arrays.layer(f"extractor/inner/{level}", gain=0.1)
            arrays.layer(f"extractor/outer/{level}", side=3)
            arrays.layer(f"mask_head/conv{level + 1}/conv", side=3)
        arrays.layer("bbox_head/fc1", inputs=WIDTH * 49, side=0)
        arrays.layer("bbox_head/fc2", side=0)
        arrays.layer("mask_head/conv5", side=2)
        arrays.layer("mask_head/seg", 1 + CLASSES)
        arrays.last_layers(("rpn/conv", "rpn/loc", "rpn/conf", "bbox_head/loc", "bbox_head/conf"), anchors or 3)
    return dict(arrays)
