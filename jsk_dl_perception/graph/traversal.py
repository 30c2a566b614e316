"""TEMPORARY."""

from jsk_dl_perception.graph.ir import (
    ancestors,
    attributes,
    node_inputs,
    static_shape,
    subgraphs,
    walk_nodes,
)

__all__ = ["ancestors", "attributes", "node_inputs", "static_shape", "subgraphs", "walk_nodes"]
