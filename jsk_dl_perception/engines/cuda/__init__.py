"""The CUDA engine: a small compiler and its runtime. Only `engine`, `runner` and `convolutions` need a GPU."""
