"""From an ONNX graph to an execution plan. No pass needs a GPU."""
