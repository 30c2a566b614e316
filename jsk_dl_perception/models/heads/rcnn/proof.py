"""Shows that the rebuilt stages of an exported R-CNN give what its own do.

Both get the same noise in place of what the layers give. So no layer has to run, and there are boxes to compare,
which a trained network would not find in an image of noise.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Builder, Graph, ancestors, node_inputs
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.heads.export import Export
from jsk_dl_perception.models.heads.rcnn.layout import Layout, UnknownLayoutError, box_outputs, of_type
from jsk_dl_perception.models.heads.rcnn.rebuild import add_candidates, add_pooling, add_proposals
from jsk_dl_perception.models.limits import MAX_BOXES, MAX_FEATURE_MAP_VALUES
from jsk_dl_perception.models.rcnn import image_extent

Array = NDArray[Any]
_TOLERANCE = 0.02
# The export moves each level's boxes apart before NMS, which rounds them, so a few IoUs fall on the other side.
_MIN_SHARE_OF_PROPOSALS = 0.98
_MAX_PROPOSALS = 10_000
# The trial's proposals: some of every size, each with neighbours for NMS to drop.
_SIDES = np.geomspace(2, 900, 16)
_NEIGHBOURS = 3


def prove(export: Export, layout: Layout) -> None:
    """Raise UnknownLayoutError unless each rebuilt stage agrees with the export, or InputError if one cannot run."""
    proposal_count = layout.proposal_selection.limit
    counts = (proposal_count, layout.pre_nms_count)
    if not all(1 <= count <= _MAX_PROPOSALS for count in counts) or layout.box_selection.limit < 1:
        raise UnknownLayoutError(f"its limits on proposals are not from 1 to {_MAX_PROPOSALS}")
    if not 1 <= proposal_count * layout.class_count <= MAX_BOXES or len(layout.box_coder.weights) != 4:
        raise UnknownLayoutError("its box head does not have torchvision's deltas")
    random = np.random.default_rng(0)
    shapes = _backbone_shapes(export, layout)
    inputs = _noise_for_convolutions(export, layout, shapes, random)
    _compare_proposals(export, layout, inputs)

    proposals = _trial_proposals(random, *shapes[layout.resized][:1:-1])
    logits = random.normal(0, 2, (len(proposals), 1 + layout.class_count))
    deltas = random.normal(0, 0.1, (*logits.shape, 4))
    # The smallest box grows past the limit, and the next shrinks to nothing.
    deltas[0, :, 2:] = 5
    deltas[1, :, 2:] = -9
    inputs[layout.proposals] = proposals.astype(np.float32)
    inputs[layout.class_logits] = logits.astype(np.float32)
    inputs[layout.box_deltas] = (deltas * layout.box_coder.weights).reshape(len(proposals), -1).astype(np.float32)
    _compare_heads(export, layout, inputs)


def _backbone_shapes(export: Export, layout: Layout) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the resized image, and of the output of each convolution before the proposals."""
    convolutions = of_type(ancestors(export.proto.graph.node, [layout.proposals]), "Conv")
    names = [layout.resized, *(node.output[0] for node in convolutions)]
    builder = Builder(export.proto)
    builder.nodes += export.proto.graph.node
    image = helper.make_tensor_value_info(export.image.name, export.image.elem_type, export.image.shape(export.size))
    graph = fold_constants(Graph.of(builder.finish([image], list(map(helper.make_empty_tensor_value_info, names)))))
    shapes = {name: graph.shape(name) or () for name in names}
    if not all(len(shape) == 4 and 0 < np.prod(shape) <= MAX_FEATURE_MAP_VALUES for shape in shapes.values()):
        raise UnknownLayoutError("the sizes of its feature maps do not follow from that of its input")
    return shapes


def _noise_for_convolutions(
    export: Export, layout: Layout, shapes: Mapping[str, tuple[int, ...]], random: np.random.Generator
) -> dict[str, Array]:
    """Return a black image, and noise for the output of each convolution that the stages read."""
    poolings = filter(None, (layout.box_pooling, layout.mask_pooling))
    wanted = [layout.proposals, *(name for pooling in poolings for name in pooling.features)]
    other_nodes = [node for node in export.proto.graph.node if node.op_type != "Conv"]
    read = {*wanted, *(name for node in ancestors(other_nodes, wanted) for name in node_inputs(node))}
    names = [name for name in shapes if name in read and name != layout.resized]
    inputs: dict[str, Array] = {name: random.standard_normal(shapes[name], np.float32) for name in names}
    image = export.image
    inputs[image.name] = np.zeros(image.shape(export.size), helper.tensor_dtype_to_np_dtype(image.elem_type))
    return inputs


def _trial_proposals(random: np.random.Generator, width: int, height: int) -> Array:
    centres = random.uniform(0.2, 0.8, (len(_SIDES), 2)).repeat(_NEIGHBOURS, axis=0) * (width, height)
    half_sizes = _SIDES.repeat(_NEIGHBOURS)[:, None] * random.uniform(0.4, 0.6, centres.shape)
    return np.clip(np.hstack([centres - half_sizes, centres + half_sizes]), 0, (width, height) * 2)


def _compare_proposals(export: Export, layout: Layout, inputs: Mapping[str, Array]) -> None:
    builder = _without_producers(export, inputs)
    theirs, ours, factors = _run(builder, inputs, [layout.proposals, *add_proposals(builder, layout)])
    ours = ours[factors > 0]
    shared_count = sum(bool((np.abs(ours - box).max(axis=1) < _TOLERANCE).any()) for box in theirs)
    if shared_count < _MIN_SHARE_OF_PROPOSALS * max(len(theirs), len(ours), 1):
        raise UnknownLayoutError("it chooses other proposals than torchvision")


def _compare_heads(export: Export, layout: Layout, inputs: Mapping[str, Array]) -> None:
    builder = _without_producers(export, inputs)
    factors = builder.constant(np.ones(len(inputs[layout.proposals])))
    candidates = add_candidates(builder, layout, layout.proposals, factors)
    boxes, scores, labels = _add_nms(builder, layout, *candidates)
    zoom = builder.op("Div", image_extent(builder, layout.resized), np.array(export.size * 2, np.float32))
    ours = {"boxes": builder.op("Div", boxes, zoom), "scores": scores, "labels": labels}
    values = _run(builder, inputs, [*ours.values(), *box_outputs(export.proto)])
    for name, expected in zip(ours, values, strict=False):
        if not any(_is_close(expected, output) for output in values[len(ours) :]):
            raise UnknownLayoutError(f"none of its outputs holds the {name} that torchvision would give")
    for pooling, regions in ((layout.box_pooling, layout.proposals), (layout.mask_pooling, boxes)):
        if pooling and not _is_close(*_run(builder, inputs, [add_pooling(builder, pooling, regions), pooling.output])):
            raise UnknownLayoutError("it pools features otherwise than torchvision")


def _add_nms(builder: Builder, layout: Layout, boxes: str, scores: str) -> tuple[str, str, str]:
    """Add what an engine does with the candidates, and return the kept boxes, scores and labels, best first."""
    op = builder.op
    selection = layout.box_selection
    class_count = layout.class_count
    # Each class is a batch of its own, since it has its own boxes.
    class_boxes = op("Transpose", op("Reshape", boxes, [-1, class_count, 4]), perm=(1, 0, 2))
    class_scores = op("Reshape", op("Transpose", scores), [class_count, 1, -1])
    kept = op("NonMaxSuppression", class_boxes, class_scores, [selection.limit], [selection.nms_thresh], [0.0])
    class_ids = op("Gather", kept, 0, axis=1)
    rows = op("Add", op("Mul", op("Gather", kept, 2, axis=1), class_count), class_ids)
    kept_scores = op("Gather", op("Reshape", scores, [-1]), rows)
    order = f"{op('TopK', kept_scores, op('Shape', rows), axis=0)}_order"
    builder.nodes[-1].output.append(order)
    best = builder.slice(order, 0, selection.limit, axis=0)
    labels = op("Add", op("Gather", class_ids, best), 1)
    return op("Gather", boxes, op("Gather", rows, best)), op("Gather", kept_scores, best), labels


def _is_close(ours: Array, theirs: Array) -> bool:
    return ours.size == theirs.size > 0 and np.allclose(ours.ravel(), theirs.ravel(), rtol=0, atol=_TOLERANCE)


def _without_producers(export: Export, inputs: Mapping[str, Array]) -> Builder:
    """Return a builder with the export's nodes, but for those whose outputs are given."""
    builder = Builder(export.proto)
    builder.nodes += [node for node in export.proto.graph.node if inputs.keys().isdisjoint(node.output)]
    return builder


def _run(builder: Builder, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
        for name, values in inputs.items()
    ]
    graph = builder.finish(declared, [helper.make_empty_tensor_value_info(name) for name in outputs])
    return open_session(graph, optimise=False).run(inputs)
