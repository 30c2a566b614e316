"""The node's 3D half: depth, calibration, TF and the 3D topics."""
