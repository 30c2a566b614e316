"""Rebuilds the export of one of torchvision's R-CNNs with fixed shapes, so that all of it can run on a GPU.

An export's layers stay as they are. The nodes that choose proposals, pool features and filter boxes have shapes that
depend on the frame, so layout.py reads their constants, rebuild.py replaces them, and proof.py compares the two.
"""
