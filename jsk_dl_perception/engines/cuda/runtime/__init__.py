"""Run an execution plan on a GPU with CuPy and cuDNN. engine.py is the entry point."""
