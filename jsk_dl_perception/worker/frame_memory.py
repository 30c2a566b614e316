"""Shared memory that a camera or decoder writes frames into, and from which the worker reads them with no copy."""

import ctypes
import math
import mmap
import operator
import os
import secrets
import weakref
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.tiles import Crop
from jsk_dl_perception.processes import open_memory_file
from jsk_dl_perception.worker.protocol import ResourceError, resource_error
from jsk_dl_perception.worker.shared_buffer import seal

#: The most that one array may take. It is four of the largest frames, or 388 of 720p.
MAX_ARRAY_BYTES = 1 << 30
# Frames, rows, columns and channels.
_MAX_AXES = 4
_VIEWS = (np.ndarray, memoryview)

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class FileMapping:
    """A file's bytes for `np.asarray`, which are unmapped with their last view. Raises OSError.

    Python's own `mmap` would keep a file descriptor for each.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self.address: int = _LIBC.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # At exit, a camera's thread may still be writing.
        weakref.finalize(self, _LIBC.munmap, self.address, size).atexit = False
        self.size = size
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}


class FrameMemory(FileMapping):
    """The client's side: a sealed memory file, which stays open for any worker that is yet to get it."""

    def __init__(self, size: int) -> None:
        with open_memory_file("jsk_dl_array") as file:
            file.truncate(size)
            seal(file.fileno())
            super().__init__(file.fileno(), size)
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        #: What requests call it.
        self.key = secrets.randbits(64)


def allocate_frame(shape: Iterable[int]) -> Pixels:
    """Return an array of zeros in a new `FrameMemory`. Raises InputError for a bad shape, and ResourceError."""
    sides = _check_shape(shape)
    try:
        return np.asarray(FrameMemory(math.prod(sides))).reshape(sides)
    except OSError as error:
        raise resource_error(error) or ResourceError(f"cannot make shared memory for the frame: {error}") from None


def _check_shape(shape: Iterable[int]) -> tuple[int, ...]:
    try:
        # NumPy's rules, by which a lone number is a shape too.
        sides = tuple(map(operator.index, islice(shape, _MAX_AXES + 1) if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        sides = ()
    if not 0 < len(sides) <= _MAX_AXES or min(sides) < 1 or isinstance(shape, bytes):
        raise InputError(
            f"shape must be 1 to {_MAX_AXES} whole numbers above 0, such as (height, width, 3), not {shape!r:.80}"
        )
    if math.prod(sides) > MAX_ARRAY_BYTES:
        raise InputError(f"an array of shape {sides} takes more than the limit of {MAX_ARRAY_BYTES >> 20} MiB")
    return sides


class FramePlace(NamedTuple):
    """Where in a `FrameMemory` the rows lie that hold a frame."""

    memory: FrameMemory
    offset: int
    #: The pixels that each of those rows has before the frame's and after them.
    margins: tuple[int, int]


def find_frame(frame: Frame) -> FramePlace | None:
    """Return the place of a frame, or of a crop of one, that lies in a `FrameMemory` without gaps. Otherwise None."""
    whole = frame.whole.pixels if isinstance(frame, Crop) else frame.pixels
    memory = _owner_of(whole)
    if not (isinstance(memory, FrameMemory) and whole.flags.c_contiguous):
        return None
    offset = whole.ctypes.data - memory.address
    if not isinstance(frame, Crop):
        return FramePlace(memory, offset, (0, 0))
    _, width, channels = whole.shape
    return FramePlace(memory, offset + frame.top * width * channels, (frame.left, width - frame.left - frame.size[0]))


def _owner_of(view: Any) -> object:
    """Return the object whose memory an array shows, or None if that is its own."""
    while isinstance(view, _VIEWS):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view
