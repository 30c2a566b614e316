"""The detectors that can be trained: SSD on a ResNet, and the YOLO of a Darknet cfg."""
