"""Running an execution plan on a GPU with CuPy and cuDNN."""
