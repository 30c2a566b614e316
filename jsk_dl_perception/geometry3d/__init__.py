"""Camera models, and 3D boxes and keypoints from depth images."""
