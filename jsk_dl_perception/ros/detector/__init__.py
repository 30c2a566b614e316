"""The detector node: its executables, lifecycle, parameters and stream of frames."""
