"""Compile an ONNX graph to an execution plan. No pass needs a GPU.

`lowering.compile_model` is the entry point. It turns each node into a lazy tensor (expressions.py) with the help of
operators/, and a `Program` generates a fused kernel for each tensor that has to be in memory. The result is a `Plan`,
to which schedule.py then assigns streams and memory.
"""
