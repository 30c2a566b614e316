"""Camera models, and 3D boxes from depth images."""
