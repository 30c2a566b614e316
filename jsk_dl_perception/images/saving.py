"""Images and videos written to files."""

import threading
from pathlib import Path

import cv2

from ..errors import InputError
from ..paths import write_whole, writing
from ..stopping import CLOSERS
from .encodings import Pixels

VIDEO_CODECS = {".avi": "MJPG", ".mkv": "mp4v", ".mov": "mp4v", ".mp4": "mp4v"}


def save_image(path: Path, pixels: Pixels) -> None:
    """Write a bgr8 image in the format that its suffix names."""
    try:
        encoded, data = cv2.imencode(path.suffix, pixels)
    except cv2.error:
        encoded = False
    if not encoded:
        raise InputError(f"cannot write {path}: its suffix names no format for colour images; try .jpg or .png")
    write_whole(path, data.tobytes())


class Video:
    """A video file of one frame size. Frames of another size are scaled to it."""

    def __init__(self, path: Path, size: tuple[int, int], rate: float) -> None:
        self._size, self._lock = size, threading.Lock()
        with writing(path):
            path.touch()
        self._writer = cv2.VideoWriter(
            str(path), cv2.VideoWriter.fourcc(*VIDEO_CODECS[path.suffix.lower()]), rate, size
        )
        if not self._writer.isOpened():
            raise InputError(f"cannot write {path}: this OpenCV has no encoder for it; try .avi")
        CLOSERS.add(self.close)

    def add(self, pixels: Pixels) -> None:
        """Append a bgr8 frame."""
        with self._lock:
            self._writer.write(pixels if pixels.shape[1::-1] == self._size else cv2.resize(pixels, self._size))

    def close(self) -> None:
        """Finish the file. Any thread may do so."""
        with self._lock:
            self._writer.release()
        CLOSERS.discard(self.close)
