"""The last pass: one block of device memory, in which buffers that are never alive together share their place."""

from collections.abc import Sequence
from dataclasses import dataclass

from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Convolution, Plan

# Which steps may run side by side. One frame's layers are too small to fill a GPU, so branches share it.

STREAMS = 6


@dataclass(frozen=True)
class Turn:
    """A step's stream, the steps of other streams that it waits for, and as bits all steps that end before it."""

    stream: int
    waits: tuple[int, ...]
    earlier: int


def schedule(plan: Plan) -> list[Turn]:
    """A turn for each step. cuDNN's handle and workspace belong to stream 0, so its steps stay there."""
    turns: list[Turn] = []
    writers: dict[Buffer, int] = {}
    # Each stream's last step.
    ends = [-1] * STREAMS
    for index, step in enumerate(plan.steps):
        needs = sorted({writers[buffer] for buffer in step.buffers if buffer in writers}, reverse=True)
        earlier = 0
        for need in needs:
            earlier |= turns[need].earlier | 1 << need
        # Best is a stream whose work has to end first anyway, then an unused one, and then the longest idle.
        behind = [end for end in ends if end >= 0 and earlier >> end & 1]
        on_cudnn = isinstance(step, Convolution) and step.for_cudnn
        stream = 0 if on_cudnn else ends.index(max(behind) if behind else min(ends))
        if (last := ends[stream]) >= 0:
            earlier |= turns[last].earlier | 1 << last
        turns.append(Turn(stream, tuple(need for need in needs if turns[need].stream != stream), earlier))
        writers[step.buffers[0]] = ends[stream] = index
    return turns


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
    offsets = {buffer: offset * frames for buffer, offset in shared.items()}
    size = size * frames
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
