"""Uploading the next batch's frames while the GPU runs this one. Eight of 720p take over half as long as YOLOv8n."""

import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cupy

from jsk_dl_perception.engines.base import MAX_BATCH_SIZE
from jsk_dl_perception.engines.cuda.runtime.gpu import Gpu, allocate, upload
from jsk_dl_perception.images.encodings import Frame

# For the batch that runs and the next.
_MAX_SLOTS = 2 * MAX_BATCH_SIZE
# Enough for 1080p. Slots for larger frames would take more memory than a small model.
_MAX_FRAME_BYTES = 8 << 20
# Slots grow by this much, so that a data set's many sizes do not each need a new one.
_SLOT_STEP = 1 << 20


@dataclass(eq=False)
class _Slot:
    """Device memory for one frame. It is free again once that `Frame` has been dropped."""

    memory: Any
    frame: weakref.ref[Frame]


class EarlyUploads:
    """Frames that are on the device, or on their way, before their batch. It takes memory only once frames overlap."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._uploaded = cupy.cuda.Event(disable_timing=True)
        self._slots: list[_Slot] = []

    def add(self, frame: Frame) -> None:
        """Start to upload a frame if there is room. Its pixels must not change while the object lives."""
        pixels = frame.pixels
        if pixels.nbytes > _MAX_FRAME_BYTES or not pixels.flags.c_contiguous:
            return
        held = [slot.frame() for slot in self._slots]
        if any(each is frame for each in held):
            return
        index = next((index for index, each in enumerate(held) if each is None), len(held))
        if index < len(held) and self._slots[index].memory.mem.size >= pixels.nbytes:
            memory = self._slots[index].memory
        elif index == _MAX_SLOTS or (memory := self._allocate(pixels.nbytes)) is None:
            return
        upload(memory.ptr, pixels, self._stream)
        self._slots[index : index + 1] = [_Slot(memory, weakref.ref(frame))]

    def addresses(self, stream: Any) -> dict[int, int]:
        """Return the address of each frame by its `id`, and have the stream wait until they are all there."""
        found = {id(frame): slot.memory.ptr for slot in self._slots if (frame := slot.frame())}
        if found:
            self._uploaded.record(self._stream)
            stream.wait_event(self._uploaded)
        return found

    def _allocate(self, size: int) -> Any:
        """Return device memory, or None if there is none or a graph is being captured."""
        if not self._gpu.capture_lock.acquire(blocking=False):
            return None
        try:
            # The slot that this replaces may still be written to.
            self._stream.synchronize()
            with suppress(MemoryError):
                return allocate(size + -size % _SLOT_STEP)
            return None
        finally:
            self._gpu.capture_lock.release()
