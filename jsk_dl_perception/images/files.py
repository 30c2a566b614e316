"""Reading frames from image files, folders, videos and webcams, and writing images."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import cast

import cv2

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path, files_below
from jsk_dl_perception.images.encodings import Pixels, decode_image
from jsk_dl_perception.settings import PixelRange
from jsk_dl_perception.writing import descriptor_path, write_atomically

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# A stream that states no frame rate, or an absurd one, is given the default.
_MAX_FRAME_RATE = 1000
_DEFAULT_FRAME_RATE = 30.0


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
    """One bgr8 frame of a source."""

    source: Source
    index: int
    pixels: Pixels
    #: The stream's frames a second, or 0 for an image.
    rate: float = 0.0
    #: On the steady clock.
    read_at: float = field(default_factory=time.monotonic)

    @property
    def title(self) -> str:
        """The frame's name in a line of output."""
        return str(self.source.name) if self.source.is_image else f"{self.source.name} frame {self.index}"


def find_sources(arguments: Sequence[str]) -> list[Source]:
    """Return the sources that the arguments name. A folder stands for its images, and a number N for /dev/videoN.

    Raises InputError for an argument that names nothing.
    """
    sources = []
    for argument in arguments:
        path = expand_path(argument)
        if argument.isdigit() and not path.exists():
            path = Path(f"/dev/video{argument}")
        if path.is_dir():
            sources += _images_in(path)
        elif path.exists():
            sources.append(Source(path, Path(path.name)))
        else:
            raise InputError(f"{path}: no such file, folder or camera")
    return sources


def _images_in(folder: Path) -> list[Source]:
    sources = (Source(path, path.relative_to(folder)) for path in sorted(files_below(folder), key=natural_sort_key))
    images = [source for source in sources if source.is_image]
    if not images:
        raise InputError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)})")
    return images


def natural_sort_key(path: Path) -> list[str]:
    """Return a key by which `2` sorts before `10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def read_frames(source: Source, pixel_range: PixelRange = "auto") -> Iterator[SourceFrame]:
    """Yield the source's frames in order. Raises InputError for a bad file, a cut-off video or a camera that stops."""
    if source.is_image:
        yield _read_image(source, pixel_range)
    else:
        yield from _read_stream(source)


def _read_image(source: Source, pixel_range: PixelRange) -> SourceFrame:
    try:
        data = source.path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {source.path}: {error.strerror}") from None
    return SourceFrame(source, 0, decode_image(data, str(source.path), pixel_range))


def _read_stream(source: Source) -> Iterator[SourceFrame]:
    with _open_capture(source) as capture:
        stated_rate = capture.get(cv2.CAP_PROP_FPS)
        rate = stated_rate if 0 < stated_rate <= _MAX_FRAME_RATE else _DEFAULT_FRAME_RATE
        stated_count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        for index in count():
            has_frame, pixels = capture.read()
            if not has_frame:
                break
            yield SourceFrame(source, index, cast(Pixels, pixels), rate)
    if source.is_camera or index == 0:
        raise InputError(f"{source.path} stopped giving frames after {index}")
    # Some containers only estimate their length, so a small shortfall means nothing.
    if index < 0.9 * stated_count - 2:
        raise InputError(f"{source.path} ends after {index} of its {stated_count:.0f} frames; it may be cut off")


@contextmanager
def _open_capture(source: Source) -> Iterator[cv2.VideoCapture]:
    with _name_for_opencv(source.path) as name:
        capture = cv2.VideoCapture(name, cv2.CAP_V4L2 if source.is_camera else cv2.CAP_ANY)
    try:
        if not capture.isOpened():
            hint = "is it a camera, and free to use?" if source.is_camera else "it is no image or video OpenCV knows"
            raise InputError(f"cannot open {source.path}: {hint}")
        yield capture
    finally:
        capture.release()


@contextmanager
def _name_for_opencv(path: Path) -> Iterator[str]:
    """Yield a name by which OpenCV can open the file. One that is not UTF-8 would crash it."""
    # Any other is kept, since FFmpeg knows some formats by their suffix, and a playlist has its parts beside it.
    if str(path).isprintable():
        yield str(path)
        return
    descriptor = os.open(path, os.O_PATH)
    try:
        yield str(descriptor_path(descriptor))
    finally:
        os.close(descriptor)


def save_image(path: Path, pixels: Pixels) -> None:
    """Write a bgr8 image in the format that its suffix names. Raises InputError if it cannot be written."""
    try:
        encoded, data = cv2.imencode(path.suffix, pixels)
    except cv2.error:
        encoded = False
    if not encoded:
        raise InputError(f"cannot write {path}: its suffix names no format for colour images; try .jpg or .png")
    write_atomically(path, data.tobytes())
