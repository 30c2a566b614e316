"""The YOLO of a Darknet cfg."""
