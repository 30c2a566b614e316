"""Cutting an export before its NMS, so that the engines run that themselves, and a GPU runs the whole model.

This file finds the tensors from which the export chooses its rows. nms_trials.py finds out how it chooses.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder, ancestors, node_inputs, subgraphs, walk_nodes
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.heads.base import as_rows
from jsk_dl_perception.models.heads.export import Export
from jsk_dl_perception.models.heads.nms_trials import Candidates, NmsForm, Selector, identify_nms
from jsk_dl_perception.models.heads.trial import Values, are_scores
from jsk_dl_perception.models.model import NO_NMS, Decoded, NmsRules

# The nodes that read all candidates, and those after which only some are left.
_READERS = ("ArgMax", "Gather", "GatherElements", "GatherND", "Loop", "ReduceMax")
_SELECTORS = ("Compress", "NonMaxSuppression", "NonZero", "TopK")
_MAX_CUTS_TRIED = 8


class _Tensor(NamedTuple):
    """A tensor with a row for each candidate, and its value for a frame of noise."""

    name: str
    value: Values

    @property
    def is_padded(self) -> bool:
        """Whether the export has filled up a batch, of which the frame is the first."""
        return self.value.ndim > 2 and len(self.value) > 1

    @property
    def shape(self) -> tuple[int, int]:
        """The frame's rows and columns."""
        columns = self.value.shape[-1]
        return (self.value[0] if self.is_padded else self.value).size // columns, columns

    def holding(self, rows: Values) -> Values:
        """Return a value of this tensor in which the frame has these rows."""
        value = np.zeros(self.value.shape, self.value.dtype)
        value.reshape(-1)[: rows.size] = rows.ravel()
        return value

    def read(self, builder: Builder) -> str:
        """Add the nodes that give the frame's rows as float32."""
        return as_rows(builder, builder.op("Gather", self.name, 0) if self.is_padded else self.name, self.shape[1])


@dataclass(frozen=True)
class NmsCut:
    """The tensors from which an export chooses its rows, and how it does."""

    form: NmsForm
    #: The boxes, the scores, and any values that go with each box.
    tensors: Sequence[_Tensor]
    nms: BuiltInNms
    #: The factor on each of a box's four numbers on the way to the output.
    box_scale: Values

    def decode(self, builder: Builder) -> tuple[Decoded, str]:
        """Add the nodes that read the candidates. Return their boxes and scores, and the tensor of any other values."""
        op = builder.op
        form = self.form
        boxes, scores, *values = (tensor.read(builder) for tensor in self.tensors)
        if form.has_background:
            scores = builder.slice(scores, 1, 1 + form.class_count)
        if (self.box_scale != 1).any():
            boxes = op("Mul", boxes, self.box_scale)
        if form.clips and not self.nms.clip_to:
            boxes = op("Min", op("Max", boxes, 0.0), np.array(form.frame * 2, np.float32))
            sides = op("Sub", builder.slice(boxes, 2, 4), builder.slice(boxes, 0, 2))
            areas = op("Mul", builder.slice(sides, 0, 1), builder.slice(sides, 1, 2))
            scores = op("Mul", scores, builder.to_float(op("Greater", areas, 0.0)))
        rules = NmsRules(built_in=self.nms)
        decoded = Decoded(boxes, scores, form.class_count, NO_NMS, nms_in_file=True, nms_rules=rules)
        return decoded, values[0] if values else ""


def find_nms_cut(
    export: Export, form: NmsForm, outputs: Sequence[str], to_rows: Callable[..., Values]
) -> NmsCut | None:
    """Return where an export can be cut, or None unless trials show that the engines would give its very rows.

    `to_rows` takes the values of the outputs, and returns rows of a box, a score, a class id from 0, and other values.
    """
    with suppress(InputError):
        for tensors in islice(_possible_cuts(export, form), _MAX_CUTS_TRIED):
            # It fails if one of the tensors is not what it was taken for.
            with suppress(InputError):
                if found := identify_nms(_selector(export, form, tensors, outputs, to_rows), form):
                    return NmsCut(form, tensors, *found)
    return None


def _possible_cuts(export: Export, form: NmsForm) -> Iterator[tuple[_Tensor, ...]]:
    """Yield the sets of tensors that have the shapes of the candidates' boxes, scores and other values."""
    nodes = export.proto.graph.node
    computed = {name for node in nodes for name in node.output}
    selected: set[str] = set()
    for node in nodes:
        is_selector = any(inner.op_type in _SELECTORS for inner in walk_nodes([node]))
        if is_selector or not selected.isdisjoint(node_inputs(node)):
            selected.update(node.output)
    read = [name for node in export.postprocessing_nodes(*_READERS) for name in node_inputs(node)]
    read += [node.output[0] for node in export.postprocessing_nodes("Softmax")]
    names = [name for name in dict.fromkeys(read) if name in computed and name not in selected]
    if not (selected and names):
        return
    tensors = [
        _Tensor(name, value)
        for name, value in zip(names, export.run_on_noise(names), strict=True)
        if value.dtype.kind == "f" and value.ndim > 1 and value.size
    ]

    def with_columns(count: int) -> list[_Tensor]:
        return [tensor for tensor in tensors if tensor.shape[1] == count]

    # The scores may have four columns too.
    boxes = sorted(with_columns(4), key=lambda tensor: are_scores(tensor.value))
    scores = [tensor for tensor in with_columns(form.has_background + form.class_count) if are_scores(tensor.value)]
    values = [with_columns(form.value_count)] if form.value_count else []
    for cut in product(boxes, scores, *values):
        if len({tensor.name for tensor in cut}) == len(cut) and len({tensor.shape[0] for tensor in cut}) == 1:
            yield cut


def _selector(
    export: Export, form: NmsForm, tensors: Sequence[_Tensor], outputs: Sequence[str], to_rows: Callable[..., Values]
) -> Selector:
    """Return the part of the export that follows these tensors. Raises InputError if it cannot be run."""
    image = export.image
    # What is left may still ask for the frame's shape.
    blank = np.zeros(image.shape(export.size), helper.tensor_dtype_to_np_dtype(image.elem_type))
    builder = Builder(export.proto)
    replaced = {tensor.name for tensor in tensors}
    for node in export.proto.graph.node:
        builder.nodes.append(_without_outputs(node, replaced))
    examples = {image.name: blank, **dict(tensors)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in examples.items()
    ]
    part = builder.finish(inputs, [helper.make_empty_tensor_value_info(name) for name in outputs])
    session = open_session(part, optimise=False)

    def run(candidates: Candidates) -> Values:
        # The background is certain everywhere, which must not matter.
        scores = np.pad(candidates.scores, ((0, 0), (int(form.has_background), 0)), constant_values=1)
        arrays = zip(tensors, (candidates.boxes, scores, candidates.values), strict=False)
        given = {tensor.name: tensor.holding(array) for tensor, array in arrays}
        return to_rows(*session.run({image.name: blank, **given}))

    tail = ancestors(builder.nodes, outputs)
    return Selector(run, tensors[0].shape[0], tensors[0].value.dtype, _scalars(tail, part.graph.initializer))


def _without_outputs(node: NodeProto, names: set[str]) -> NodeProto:
    """Return the node, or a copy that no longer writes these tensors."""
    if names.isdisjoint(node.output):
        return node
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [f"jsk_dl/replaced/{name}" if name in names else name for name in node.output]
    return copy


def _scalars(nodes: Sequence[NodeProto], initializers: Sequence[TensorProto]) -> list[float]:
    """Return every single number that the nodes hold or read. The thresholds and limits are among them."""
    tensors: list[Any] = list(initializers)
    for node in walk_nodes(nodes):
        tensors += [attribute.t for attribute in node.attribute if attribute.HasField("t")]
        tensors += [tensor for body in subgraphs(node) for tensor in body.initializer]
    arrays = [numpy_helper.to_array(tensor) for tensor in tensors if set(tensor.dims) <= {1}]
    return sorted({float(array.item()) for array in arrays if array.dtype.kind in "fi"})
