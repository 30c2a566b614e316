"""The nodes that feed a detector in the demo and in replay."""
