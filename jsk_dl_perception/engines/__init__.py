"""The engines that run a model: ONNX Runtime on the CPU, and a small compiler for CUDA."""
