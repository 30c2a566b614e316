"""Takes a serialised message from a subscription through rcl, the C library under rclpy.

rclpy's own function copies the message into new memory twice while it holds the GIL, and does not say which publisher
sent it. Here the middleware writes it where the caller wants it. The function and the structs are public ones of rcl,
rmw and rcutils.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import DetectorError

#: Returns an array of so many bytes.
AllocateBytes = Callable[[int], NDArray[np.uint8]]

_OK = 0
_NO_MESSAGE = 401
_NO_SEQUENCE_NUMBER = 2**64 - 1
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_Deallocate = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_Reallocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_ZeroAllocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p)


class _SerializedMessage(ctypes.Structure):
    """`rcl_serialized_message_t`, which ends with its `rcutils_allocator_t`."""

    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("allocate", _Allocate),
        ("deallocate", _Deallocate),
        ("reallocate", _Reallocate),
        ("zero_allocate", _ZeroAllocate),
        ("state", ctypes.c_void_p),
    )


class _MessageInfo(ctypes.Structure):
    """`rmw_message_info_t`, with room for what differs between distributions at its end."""

    _fields_ = (
        ("source_timestamp", ctypes.c_int64),
        ("received_timestamp", ctypes.c_int64),
        ("publication_sequence_number", ctypes.c_uint64),
        ("reception_sequence_number", ctypes.c_uint64),
        ("implementation_identifier", ctypes.c_void_p),
        ("publisher_gid", ctypes.c_uint8 * 16),
        ("room", ctypes.c_uint8 * 256),
    )


class TakenMessage(NamedTuple):
    """A serialised message, and where it stands among those of its publisher."""

    data: memoryview
    publisher: bytes
    #: None if the middleware does not tell it.
    sequence_number: int | None


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """Return an array in ordinary memory."""
    return np.empty(size, np.uint8)


class MessageTaker:
    """Takes messages for one thread. That must not be the main one, where a signal could raise inside a callback."""

    def __init__(self) -> None:
        self._take = ctypes.CDLL("librcl.so").rcl_take_serialized_message
        self._take.argtypes = [ctypes.c_void_p] * 4
        self._info = _MessageInfo()
        self._allocate: AllocateBytes = allocate_bytes
        self._memory: NDArray[np.uint8] | None = None
        # The middleware only ever resizes the buffer, but rcutils refuses an allocator that lacks a function.
        self._message = _SerializedMessage(
            allocate=_Allocate(lambda *_: None),
            deallocate=_Deallocate(lambda *_: None),
            reallocate=_Reallocate(self._resize),
            zero_allocate=_ZeroAllocate(lambda *_: None),
        )

    def take(self, subscription: Any, allocate: AllocateBytes) -> TakenMessage | None:
        """Return the oldest message, or None if there is none. The subscription's handle must be held meanwhile."""
        message = self._message
        message.buffer = None
        message.length = 0
        message.capacity = 0
        self._allocate = allocate
        status = self._take(subscription.handle.pointer, ctypes.byref(message), ctypes.byref(self._info), None)
        memory = self._memory
        self._memory = None
        if status not in (_OK, _NO_MESSAGE):
            raise DetectorError(f"a message on {subscription.topic_name} cannot be taken: rcl gives error {status}")
        if status == _NO_MESSAGE or memory is None:
            return None
        number = self._info.publication_sequence_number
        data = memory.data[: message.length].toreadonly()
        return TakenMessage(data, bytes(self._info.publisher_gid), None if number == _NO_SEQUENCE_NUMBER else number)

    def _resize(self, _buffer: int | None, size: int, _state: None) -> int | None:
        """Do as C's `realloc` does."""
        try:
            memory = self._allocate(size)
        # After an exception ctypes would hand C an undefined address.
        except Exception:
            return None
        if self._memory is not None:
            memory[: len(self._memory)] = self._memory[:size]
        self._memory = memory
        return memory.ctypes.data
