"""Small videos for the spotter."""

import cv2

from support.spotter import scene


def video(path, count):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 320))
    for index in range(count):
        writer.write(scene(("green", index % 8 * 40, 0)))
    writer.release()
    return path


def length_of(path):
    capture = cv2.VideoCapture(str(path))
    return sum(1 for _ in iter(capture.grab, False))
