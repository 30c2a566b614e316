"""Finds the stages of an exported R-CNN and their constants, by how its nodes are connected, never by their names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper

from jsk_dl_perception.graph.ir import ancestors, attributes, node_inputs, subgraphs, walk_nodes
from jsk_dl_perception.models.rcnn import BoxCoder

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze")
# Opset 11 has no GreaterOrEqual, and says "not less".
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less")


class UnknownLayoutError(Exception):
    """An export is not built as torchvision's R-CNNs are. The message says where it differs."""


@dataclass(frozen=True)
class Selection:
    """The constants of one of the two stages that filter boxes and run NMS on them."""

    min_side: float
    min_score: float
    nms_thresh: float
    #: The most boxes that it lets through.
    limit: int


@dataclass(frozen=True)
class Pooling:
    """A head's ROIAlign. The fields are the arguments of `roi_align`."""

    features: list[str]
    scales: list[float]
    size: int
    sampling_ratio: int
    canonical_size: float
    canonical_scale: float
    #: The export's own result, which the head's layers read.
    output: str


@dataclass(frozen=True)
class Layout:
    """The tensors at which an export is cut, and the constants of what lies between them."""

    #: The image after the export's own resizing, and the limits of its sides that are found among the constants.
    resized: str
    size_limits: frozenset[float]
    #: The boxes of all anchors, decoded but not clipped, and each level's logits of holding an object.
    anchor_boxes: str
    objectness: list[str]
    pre_nms_count: int
    proposal_selection: Selection
    proposals: str
    box_pooling: Pooling
    class_logits: str
    box_deltas: str
    #: Without the background.
    class_count: int
    box_coder: BoxCoder
    box_selection: Selection
    mask_pooling: Pooling | None
    mask_logits: str | None


def descendants(nodes: Sequence[NodeProto], sources: Iterable[NodeProto]) -> list[NodeProto]:
    """Return the nodes that depend on any of the sources, in their order."""
    reached = {name for node in sources for name in node.output}
    found = []
    for node in nodes:
        if not reached.isdisjoint(node_inputs(node)):
            reached.update(node.output)
            found.append(node)
    return found


def of_type(nodes: Iterable[NodeProto], *op_types: str) -> list[NodeProto]:
    """Return the nodes of these types."""
    return [node for node in nodes if node.op_type in op_types]


def later_head_nodes(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the ROIAligns of the heads that run after the box head, for masks or keypoints, and all after them."""
    aligns = of_type(descendants(nodes, of_type(nodes, "RoiAlign")), "RoiAlign")
    return aligns + descendants(nodes, aligns)


def box_outputs(proto: onnx.ModelProto) -> list[str]:
    """Return the names of the outputs that need no head after the box head."""
    later = {name for node in later_head_nodes(proto.graph.node) for name in node.output}
    return [value.name for value in proto.graph.output if value.name not in later]


def has_keypoint_head(nodes: Sequence[NodeProto]) -> bool:
    """Return whether a head follows the box head that does not end in a sigmoid, as a mask head does."""
    later = later_head_nodes(nodes)
    in_mask_head = ancestors(later, (node.output[0] for node in of_type(later, "Sigmoid")))
    return len(of_type(in_mask_head, "RoiAlign")) < len(of_type(later, "RoiAlign"))


def read_layout(proto: onnx.ModelProto) -> Layout:
    """Return an export's layout. Raises UnknownLayoutError if a stage is not found."""
    return _Reader(proto).layout()


def _first(nodes: Iterable[NodeProto], *op_types: str) -> NodeProto:
    for node in of_type(nodes, *op_types):
        return node
    raise UnknownLayoutError(f"a {op_types[0]} node is not where torchvision has it")


class _Reader:
    """Searches an export's nodes."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._nodes = list(proto.graph.node)
        graphs = [proto.graph, *(body for node in walk_nodes(self._nodes) for body in subgraphs(node))]
        self._initializers = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._producers = {name: node for node in walk_nodes(self._nodes) for name in node.output}

    def layout(self) -> Layout:
        """Follow the graph from its first resizing to its last head."""
        suppressors = [node for node in self._nodes if of_type(walk_nodes([node]), "NonMaxSuppression")]
        if len(suppressors) != 2:
            raise UnknownLayoutError(f"it runs NMS {len(suppressors)} times, and not twice")
        proposal_nms, box_nms = suppressors
        proposer = self._before(proposal_nms)
        resize = _first(self._before(_first(proposer, "Conv")), "Resize")
        top_ks = of_type(proposer, "TopK")
        box_stage = descendants(self._before(box_nms), [proposal_nms])
        softmax = _first(reversed(box_stage), "Softmax")
        deltas = _first(reversed(self._before(_first(reversed(box_stage), "Exp"))), "Gemm")
        mask_sigmoids = of_type(later_head_nodes(self._nodes), "Sigmoid")[-1:]
        return Layout(
            resized=resize.output[0],
            size_limits=frozenset(self._operands(of_type(self._before(resize), "Mul", "Div"))),
            anchor_boxes=_first(descendants(proposer, [_first(reversed(proposer), "Exp")]), "Concat").output[0],
            objectness=[node.input[0] for node in top_ks],
            pre_nms_count=max(map(self._top_k_limit, top_ks), default=0),
            proposal_selection=self._selection(proposal_nms, descendants(proposer, top_ks)),
            proposals=_first(descendants(box_stage, [self._limiter(proposal_nms)]), "Gather").output[0],
            box_pooling=self._pooling(descendants(self._before(softmax), [proposal_nms])),
            class_logits=softmax.input[0],
            box_deltas=deltas.output[0],
            class_count=self._constant(deltas.input[-1]).size // 4 - 1,
            box_coder=BoxCoder(tuple(self._operands(of_type(descendants(box_stage, [deltas]), "Div")))),
            box_selection=self._selection(box_nms, descendants(box_stage, [softmax])),
            mask_pooling=next((self._pooling(descendants(self._before(n), [box_nms])) for n in mask_sigmoids), None),
            mask_logits=next((node.input[0] for node in mask_sigmoids), None),
        )

    def _before(self, node: NodeProto) -> list[NodeProto]:
        return ancestors(self._nodes, node_inputs(node))

    def _source(self, name: str) -> str:
        """Return the tensor whose values this one has, in whatever shape or type."""
        for _ in self._producers:
            if name not in self._producers or self._producers[name].op_type not in _KEEP_VALUES:
                break
            name = self._producers[name].input[0]
        return name

    def _producer(self, name: str) -> NodeProto:
        return self._producers.get(self._source(name), NodeProto())

    def _constant_or_none(self, name: str) -> NDArray[Any] | None:
        node = self._producer(name)
        in_node = attributes(node).get("value") if node.op_type == "Constant" else None
        tensor = self._initializers.get(self._source(name), in_node)
        return None if tensor is None else numpy_helper.to_array(tensor)

    def _constant(self, name: str) -> NDArray[Any]:
        value = self._constant_or_none(name)
        if value is None:
            raise UnknownLayoutError(f"{name[:60]!r} is no constant")
        return value

    def _operands(self, nodes: Iterable[NodeProto]) -> list[float]:
        """Return the single numbers among the nodes' inputs."""
        values = (self._constant_or_none(name) for node in nodes for name in node.input)
        return [float(value.item()) for value in values if value is not None and value.size == 1]

    def _operand(self, node: NodeProto, position: int = 0) -> float:
        values = self._operands([node])
        if len(values) <= position:
            raise UnknownLayoutError(f"a {node.op_type} node lacks the constant that it has in torchvision")
        return values[position]

    def _top_k_limit(self, top_k: NodeProto) -> int:
        """Return the limit of a TopK that takes the lesser of a constant and its level's number of anchors."""
        lesser = self._producer(top_k.input[1])
        return int(self._operand(self._producer(lesser.input[0]) if lesser.op_type == "ReduceMin" else top_k))

    def _limiter(self, suppressor: NodeProto) -> NodeProto:
        """Return the node that takes the first few of the indices that NMS has kept."""
        return _first(descendants(self._nodes, [suppressor]), "Slice")

    def _selection(self, suppressor: NodeProto, filters: Sequence[NodeProto]) -> Selection:
        """Read the stage that ends in an NMS. `filters` holds the comparisons before that."""
        comparisons = of_type(filters, *_COMPARISONS)
        of_sides = [node for node in comparisons if self._producer(node.input[0]).op_type == "Sub"]
        of_scores = [node for node in comparisons if self._producer(node.input[0]).op_type != "Sub"]
        return Selection(
            min_side=max(self._operands(of_sides), default=0.0),
            # Older releases have no threshold for proposals.
            min_score=max(self._operands(of_scores), default=0.0),
            nms_thresh=self._operand(_first(walk_nodes([suppressor]), "NonMaxSuppression"), 1),
            limit=int(self._operand(self._limiter(suppressor), 1)),
        )

    def _pooling(self, stage: Sequence[NodeProto]) -> Pooling:
        """Read the ROIAlign among the nodes from an NMS to a head's last layer."""
        first = _first(stage, "RoiAlign")
        aligns = of_type(stage, "RoiAlign")
        scales = [attributes(node).get("spatial_scale", 1.0) for node in aligns]
        # With MobileNet two maps have the same scale, and torchvision's rule never chooses the second.
        level_count = scales.index(scales[-1]) + 1
        # One level has no rule, and needs none.
        canonical_size = canonical_scale = 1.0
        if level_count > 1:
            # The rule is floor(canonical level + log2(sqrt(area) / canonical size)).
            rule = descendants(stage, [_first(stage, "Sqrt")])
            canonical_size = self._operand(_first(rule, "Div"))
            canonical_scale = math.pow(2, -round(self._operand(_first(rule, "Add"))))
        return Pooling(
            features=[node.input[0] for node in aligns[:level_count]],
            scales=scales[:level_count],
            size=attributes(first).get("output_height", 1),
            sampling_ratio=attributes(first).get("sampling_ratio", 0),
            canonical_size=canonical_size,
            canonical_scale=canonical_scale,
            output=of_type(stage, "RoiAlign", "ScatterElements")[-1].output[0],
        )
