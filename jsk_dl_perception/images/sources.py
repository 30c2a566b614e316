"""Frames from image files, folders, videos and webcams."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import cast

import cv2

from ..errors import InputError
from ..paths import expand
from .compressed import decode
from .encodings import Pixels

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
class Picture:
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
        path = expand(text)
        if text.isdigit() and not path.exists():
            path = Path(f"/dev/video{text}")
        if path.is_dir():
            found = [Source(file, file.relative_to(path)) for file in sorted(path.rglob("*"), key=natural)]
            images = [s for s in found if s.is_image and not any(part.startswith(".") for part in s.name.parts)]
            if not images:
                raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)})")
            sources += images
        elif path.exists():
            sources.append(Source(path, Path(path.name)))
        else:
            raise InputError(f"{path}: no such file, folder or camera")
    return sources


def natural(path: Path) -> list[str]:
    """A key by which `2` sorts before `10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def read(source: Source) -> Iterator[Picture]:
    """Every frame of the source, in order. A camera that stops or a video that is cut off raises InputError."""
    if source.is_image:
        try:
            pixels = decode(source.path.read_bytes(), str(source.path))
        except OSError as error:
            raise InputError(f"cannot read {source.path}: {error.strerror}") from None
        yield Picture(source, 0, pixels)
        return
    with _capture(source) as capture:
        rate, stated = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        for index in count():
            got, frame = capture.read()
            if not got:
                break
            yield Picture(source, index, cast(Pixels, frame), rate if 0 < rate <= 1000 else 30.0)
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
