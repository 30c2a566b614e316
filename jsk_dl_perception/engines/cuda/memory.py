"""The last pass: one block of device memory, in which buffers that are never alive together share their place."""

from dataclasses import dataclass

from .plan import Buffer, Plan

# Enough for any cuDNN kernel.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    """Each device buffer's offset, and the bytes that all of them need."""

    offsets: dict[Buffer, int]
    size: int


def plan_memory(plan: Plan) -> Arena:
    """Place the largest buffers first, each in the lowest gap that is free for its whole life."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for index, step in enumerate(plan.steps):
        for buffer in step.buffers:
            if buffer.data is not None or buffer is plan.request:
                lives[buffer] = 0, len(plan.steps)
            elif not buffer.on_host:
                lives[buffer] = lives.get(buffer, (index,))[0], index
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        first, last = lives[buffer]
        rivals = [other for other in offsets if lives[other][0] <= last and first <= lives[other][1]]
        offset = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + buffer.size <= offsets[rival]:
                break
            offset = max(offset, -(-(offsets[rival] + rival.size) // _ALIGNMENT) * _ALIGNMENT)
        offsets[buffer] = offset
    return Arena(offsets, max(offset + buffer.size for buffer, offset in offsets.items()))
