"""Small videos in which the spotter finds one square in each frame."""

import cv2

from support.spotter import scene


def video(path, count, first=0):
    """Write `count` frames of a green square that moves along the top row, and return the path."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 320))
    for index in range(first, first + count):
        writer.write(scene(("green", index % 8 * 40, 0)))
    writer.release()
    return path


def frame_count(path):
    """Return how many frames can be read from a video."""
    capture = cv2.VideoCapture(str(path))
    return sum(1 for _ in iter(capture.grab, False))
