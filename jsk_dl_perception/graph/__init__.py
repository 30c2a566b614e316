"""Building, inspecting and rewriting ONNX graphs."""
