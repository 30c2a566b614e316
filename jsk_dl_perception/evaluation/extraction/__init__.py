"""Turning recordings into a folder of images with pre-labels, and choosing the frames that are worth it."""
