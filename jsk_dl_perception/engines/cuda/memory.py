"""The last pass: one block of device memory, in which buffers that are never alive together share their place."""

from collections.abc import Sequence
from dataclasses import dataclass

from .plan import Buffer, Plan
from .schedule import Turn


@dataclass(frozen=True)
class Arena:
    """Each device buffer's offset, and the bytes that all of them need for a batch of `frames`."""

    offsets: dict[Buffer, int]
    size: int
    frames: int


def plan_memory(plan: Plan, turns: Sequence[Turn], most_frames: int = 1, budget: int = 0) -> Arena:
    """Make room for as many frames as fit into `budget` bytes beside the constants, and for one at least."""
    shared, size = _share(plan, turns)
    frames = max(1, min(most_frames, budget // max(size, 1)))
    offsets, size = {buffer: offset * frames for buffer, offset in shared.items()}, size * frames
    for buffer in (buffer for step in plan.steps for buffer in step.buffers):
        if buffer not in offsets and not buffer.on_host:
            offsets[buffer], size = size, size + buffer.extent(frames)
    return Arena(offsets, size, frames)


def _share(plan: Plan, turns: Sequence[Turn]) -> tuple[dict[Buffer, int], int]:
    """Place the largest buffers first, each in the lowest gap that is free for its whole life."""
    users: dict[Buffer, int] = {}
    before: dict[Buffer, int] = {}
    for index, (step, turn) in enumerate(zip(plan.steps, turns, strict=True)):
        for buffer in step.buffers:
            if buffer.data is None and not buffer.on_host and buffer is not plan.request:
                users[buffer] = users.get(buffer, 0) | 1 << index
                before.setdefault(buffer, turn.earlier)
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(users, key=lambda buffer: -buffer.size):
        # Standing earlier in the plan is not enough, since another stream may be behind.
        rivals = [other for other in offsets if users[other] & ~before[buffer] and users[buffer] & ~before[other]]
        offset = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + buffer.step <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + rival.step)
        offsets[buffer] = offset
    return offsets, max(offset + buffer.step for buffer, offset in offsets.items())
