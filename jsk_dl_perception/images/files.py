"""Frames from image files, folders, videos and webcams."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import cast

import cv2

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, naming_write_errors, write_atomically
from jsk_dl_perception.images.compressed import decode
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.signals import CLEANUP_CALLBACKS

# Images and videos written to files.

VIDEO_CODECS = {".avi": "MJPG", ".mkv": "mp4v", ".mov": "mp4v", ".mp4": "mp4v"}


def save_image(path: Path, pixels: Pixels) -> None:
    """Write a bgr8 image in the format that its suffix names."""
    try:
        encoded, data = cv2.imencode(path.suffix, pixels)
    except cv2.error:
        encoded = False
    if not encoded:
        raise InputError(f"cannot write {path}: its suffix names no format for colour images; try .jpg or .png")
    write_atomically(path, data.tobytes())


class VideoWriter:
    """A video file of one frame size. Frames of another size are scaled to it."""

    def __init__(self, path: Path, size: tuple[int, int], rate: float) -> None:
        self._size = size
        self._lock = threading.Lock()
        with naming_write_errors(path):
            path.touch()
        self._writer = cv2.VideoWriter(
            str(path), cv2.VideoWriter.fourcc(*VIDEO_CODECS[path.suffix.lower()]), rate, size
        )
        if not self._writer.isOpened():
            raise InputError(f"cannot write {path}: this OpenCV has no encoder for it; try .avi")
        CLEANUP_CALLBACKS.add(self.close)

    def add(self, pixels: Pixels) -> None:
        """Append a bgr8 frame."""
        with self._lock:
            self._writer.write(pixels if pixels.shape[1::-1] == self._size else cv2.resize(pixels, self._size))

    def close(self) -> None:
        """Finish the file. Any thread may do so."""
        with self._lock:
            self._writer.release()
        CLEANUP_CALLBACKS.discard(self.close)


IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Source:
    """An image file, a video file or a webcam. `name` is its path below the folder that was given."""

    path: Path
    name: Path

    @property
    def is_image(self) -> bool:
        """Whether it is one picture and not a stream."""
        return self.path.suffix.lower() in IMAGE_SUFFIXES

    @property
    def is_camera(self) -> bool:
        """Whether it is a device, which has no end."""
        return self.path.is_char_device()


@dataclass(frozen=True)
class SourceFrame:
    """One bgr8 frame of a source. `rate` is the stream's frames a second; `read_at` is on the steady clock."""

    source: Source
    index: int
    pixels: Pixels
    rate: float = 0.0
    read_at: float = field(default_factory=time.monotonic)

    @property
    def title(self) -> str:
        """What to call it in a line of output."""
        return str(self.source.name) + ("" if self.source.is_image else f" frame {self.index}")


def find_sources(given: Sequence[str]) -> list[Source]:
    """The sources that the arguments name. A number N is the webcam /dev/videoN."""
    sources = []
    for text in given:
        path = expand_path(text)
        if text.isdigit() and not path.exists():
            path = Path(f"/dev/video{text}")
        if path.is_dir():
            found = [Source(file, file.relative_to(path)) for file in sorted(path.rglob("*"), key=natural_sort_key)]
            images = [s for s in found if s.is_image and not any(part.startswith(".") for part in s.name.parts)]
            if not images:
                raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)})")
            sources += images
        elif path.exists():
            sources.append(Source(path, Path(path.name)))
        else:
            raise InputError(f"{path}: no such file, folder or camera")
    return sources


def natural_sort_key(path: Path) -> list[str]:
    """A key by which `2` sorts before `10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def read_frames(source: Source) -> Iterator[SourceFrame]:
    """Every frame of the source, in order. A camera that stops or a video that is cut off raises InputError."""
    if source.is_image:
        try:
            pixels = decode(source.path.read_bytes(), str(source.path))
        except OSError as error:
            raise InputError(f"cannot read {source.path}: {error.strerror}") from None
        yield SourceFrame(source, 0, pixels)
        return
    with _capture(source) as capture:
        rate = capture.get(cv2.CAP_PROP_FPS)
        stated = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        for index in count():
            got, frame = capture.read()
            if not got:
                break
            yield SourceFrame(source, index, cast(Pixels, frame), rate if 0 < rate <= 1000 else 30.0)
    if source.is_camera or index == 0:
        raise InputError(f"{source.path} stopped giving frames after {index}")
    # Some containers only estimate their length, so a small shortfall means nothing.
    if index < 0.9 * stated - 2:
        raise InputError(f"{source.path} ends after {index} of its {stated:.0f} frames; it may be cut off")


@contextmanager
def _capture(source: Source) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture(str(source.path), cv2.CAP_V4L2 if source.is_camera else cv2.CAP_ANY)
    try:
        if not capture.isOpened():
            hint = "is it a camera, and free to use?" if source.is_camera else "it is no image or video OpenCV knows"
            raise InputError(f"cannot open {source.path}: {hint}")
        yield capture
    finally:
        capture.release()
