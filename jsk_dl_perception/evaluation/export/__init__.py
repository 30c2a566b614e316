"""Writing detections, pre-labels and bags for other tools."""
