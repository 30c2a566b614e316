"""Multi-object tracking: an id for each object that lasts from frame to frame."""
