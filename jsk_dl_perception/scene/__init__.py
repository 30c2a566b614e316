"""From one frame's boxes to objects: their identity over time, and their place in space."""
