"""Find the layers of a transformer that an export spreads over several nodes: linear, layer norm and attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

from onnx import NodeProto, helper

from jsk_dl_perception.engines.cuda.compiler.fusion import find_activation, only_reader, scalar_factor
from jsk_dl_perception.engines.cuda.compiler.plan import Activation
from jsk_dl_perception.graph.ir import STANDARD_DOMAINS, Graph, attributes

#: Inputs: rows, weights [depth, columns] or else `transposed`, and an optional bias. It may end in `relu` or `silu`.
LINEAR = "jsk_dl/Linear"
#: Inputs: queries [..., Q, D], keys [..., D, K], values [..., K, V] and an optional mask, which is added to the logits
#: after they are multiplied by `scale`. With `transposed`, the values and the output have their last axes swapped.
ATTENTION = "jsk_dl/Attention"
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Layer(NamedTuple):
    """A node to lower, and the graph's nodes that it stands for if it is not one of them."""

    node: NodeProto
    parts: tuple[NodeProto, ...] = ()


def find_layers(graph: Graph) -> list[Layer]:
    """Return the graph's nodes in order, with each pattern as one layer in the place of its last node."""
    matcher = _Matcher(graph)
    by_last_output: dict[str, Layer] = {}
    taken: set[str] = set()
    layers = []
    for node in graph.nodes:
        found = matcher.match(node)
        if found and taken.isdisjoint(part.output[0] for part in found.parts):
            by_last_output[found.node.output[0]] = found
            taken.update(part.output[0] for part in found.parts)
        if node.output[0] in by_last_output:
            layers.append(by_last_output[node.output[0]])
        elif node.output[0] not in taken:
            layers.append(Layer(node))
    return layers


class _Chain:
    """Nodes of which each is the only reader of the one before, so that nothing else needs what lies between them."""

    def __init__(self, matcher: "_Matcher", first: NodeProto) -> None:
        self._matcher = matcher
        self.nodes = [first]

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]

    def take(self, *op_types: str, when: Callable[[NodeProto], object] = lambda _: True) -> NodeProto | None:
        """Append and return the next node, if it is of one of these types and meets the condition."""
        node = only_reader(self._matcher.readers, self.output, *op_types)
        if node is None or node.domain not in STANDARD_DOMAINS or not when(node):
            return None
        self.nodes.append(node)
        return node

    def take_term(self, op_type: str, when: Callable[[str], object]) -> str | None:
        """Append the next node if it is a sum or a product that keeps the shape, and return its other input."""
        graph = self._matcher.graph
        current = self.output

        def other(node: NodeProto) -> str:
            return str(node.input[1] if node.input[0] == current else node.input[0])

        def fits(node: NodeProto) -> object:
            keeps_shape = graph.shape(node.output[0]) == graph.shape(current)
            return keeps_shape and other(node) != current and when(other(node))

        node = self.take(op_type, when=fits)
        return other(node) if node else None

    def take_silu(self) -> bool:
        """Append the Sigmoid and the Mul of a SiLU, if they come next, and return whether they do."""
        readers = self._matcher.readers
        epilogue = find_activation(self._matcher.graph, readers, self.output)
        if epilogue is None or epilogue.activation is not Activation.SILU:
            return False
        self.nodes += filter(None, readers[self.output])
        return True

    def as_layer(self, op_type: str, inputs: list[str | None], **settings: Any) -> Layer:
        node = helper.make_node(op_type, [name or "" for name in inputs], [self.output], **settings)
        return Layer(node, tuple(self.nodes))


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers = graph.readers()

    def match(self, first: NodeProto) -> Layer | None:
        """Return the pattern that starts at a node, if there is one."""
        if first.domain not in STANDARD_DOMAINS or not self.graph.shape(first.output[0]):
            return None
        if first.op_type == "ReduceMean":
            return self._layer_norm(first)
        if first.op_type not in ("Gemm", "MatMul"):
            return None
        return self._attention(first) or self._linear(first)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.graph.shape(name) or ()

    def _is_row(self, name: str, columns: int) -> bool:
        """Return whether a tensor is a constant with one value for each column."""
        values = self.graph.constants.get(name)
        return values is not None and values.shape[-1:] == (columns,) and values.size == columns

    def _number(self, name: str) -> float | None:
        values = self.graph.constants.get(name)
        return float(values.item()) if values is not None and values.size == 1 else None

    def _linear(self, product: NodeProto) -> Layer | None:
        source, weights, bias = [*product.input, ""][:3]
        settings = attributes(product)
        if weights not in self.graph.constants or len(self._shape(weights)) != 2:
            return None
        columns = self._shape(product.output[0])[-1]
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if not is_plain or (bias and not self._is_row(bias, columns)):
            return None

        def keeps_columns(node: NodeProto) -> bool:
            return self._shape(node.output[0])[-1:] == (columns,)

        chain = _Chain(self, product)
        chain.take(*RESHAPES, when=keeps_columns)
        bias = bias or chain.take_term("Add", lambda name: self._is_row(name, columns)) or ""
        chain.take(*RESHAPES, when=keeps_columns)
        has_relu = bool(chain.take("Relu"))
        has_silu = not has_relu and chain.take_silu()
        inputs: list[str | None] = [source, weights, bias]
        return chain.as_layer(LINEAR, inputs, transposed=settings.get("transB", 0), relu=has_relu, silu=has_silu)

    def _layer_norm(self, mean: NodeProto) -> Layer | None:
        """Match the arithmetic in which opsets before 17 write a layer norm."""
        source = mean.input[0]
        chain = _Chain(self, mean)
        centred = chain.take("Sub", when=lambda node: node.input[0] == source)
        readers = self.readers[centred.output[0]] if centred else []
        if not self._is_mean_of_rows(mean) or len(readers) != 2:
            return None
        square, quotient = readers
        if square is None or quotient is None or not self._is_square(square):
            return None
        chain.nodes.append(square)
        if not chain.take("ReduceMean", when=self._is_mean_of_rows):
            return None
        epsilon = self._number(chain.take_term("Add", self._number) or "")
        if epsilon is None or not chain.take("Sqrt"):
            return None
        if not chain.take("Div", when=lambda node: node is quotient and node.input[1] == chain.output):
            return None
        columns = self._shape(source)[-1]
        scale = chain.take_term("Mul", lambda name: self._is_row(name, columns))
        bias = chain.take_term("Add", lambda name: self._is_row(name, columns))
        return chain.as_layer("LayerNormalization", [source, scale, bias], epsilon=epsilon) if scale else None

    def _is_mean_of_rows(self, node: NodeProto) -> bool:
        settings = attributes(node)
        axes = self.graph.constants.get(node.input[-1], settings.get("axes", []))
        last_axis = len(self._shape(node.input[0])) - 1
        return bool(settings.get("keepdims", 1)) and list(axes) in ([-1], [last_axis])

    def _is_square(self, node: NodeProto) -> bool:
        if node.op_type == "Pow":
            return self._number(node.input[1]) == 2
        return node.op_type == "Mul" and bool(node.input[0] == node.input[1])

    def _attention(self, logits: NodeProto) -> Layer | None:
        queries, keys = logits.input[:2]
        shape = self._shape(logits.output[0])
        rank = len(shape)

        def has_own_heads(name: str) -> bool:
            return len(self._shape(name)) == rank >= 2 and self._shape(name)[:-2] == shape[:-2]

        def is_along_keys(softmax: NodeProto) -> bool:
            return attributes(softmax).get("axis", -1 if self.graph.opset >= 13 else 1) in (-1, rank - 1)

        def swaps_last_axes(node: NodeProto) -> bool:
            return bool(attributes(node).get("perm") == [*range(rank - 2), rank - 1, rank - 2])

        if logits.op_type != "MatMul" or not (has_own_heads(queries) and has_own_heads(keys)):
            return None
        chain = _Chain(self, logits)
        scale = 1.0
        scaling = only_reader(self.readers, chain.output, "Mul", "Div")
        if scaling and (scaled := scalar_factor(self.graph, scaling)):
            chain.nodes.append(scaling)
            _, scale = scaled
        mask = chain.take_term("Add", lambda _: True)
        if mask in self.graph.constants and not self.graph.constants[mask].any():
            mask = None
        if not chain.take("Softmax", when=is_along_keys):
            return None
        guard = self._guard_against_nan(chain.output)
        chain.nodes += guard
        # Exports cast the weights to the type that they have, and write a dropout as an Identity.
        while chain.take("Cast", "Identity", when=self._keeps_type):
            pass
        is_transposed = bool(chain.take("Transpose", when=swaps_last_axes))
        weights = chain.output
        product = chain.take("MatMul")
        if product is None:
            return None
        found_weights, values = reversed(product.input) if is_transposed else product.input
        if found_weights != weights or values == weights or not has_own_heads(values):
            return None
        settings = {"scale": scale, "transposed": is_transposed, "zero_if_all_masked": bool(guard)}
        return chain.as_layer(ATTENTION, [queries, keys, values, mask], **settings)

    def _keeps_type(self, node: NodeProto) -> bool:
        return self.graph.types.get(node.output[0]) == self.graph.types.get(node.input[0])

    def _guard_against_nan(self, weights: str) -> list[NodeProto]:
        """Return the IsNaN and the Where with which PyTorch gives zeros to a query whose keys are all masked."""
        readers = self.readers[weights]
        if [node and node.op_type for node in readers] != ["IsNaN", "Where"]:
            return []
        is_nan, where = nodes = [node for node in readers if node]
        fills_with_zero = self._number(where.input[1]) == 0 and where.input[2] == weights
        return nodes if fills_with_zero and self.readers[is_nan.output[0]] == [where] else []
