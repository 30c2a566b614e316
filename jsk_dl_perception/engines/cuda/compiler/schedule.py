"""The last passes: assign each step to a CUDA stream, and each buffer to a place in one block of device memory.

One frame's layers are too small to fill a GPU, so the branches of a network run side by side. Buffers that are never
live together share their place. Sets of steps are bit masks, in which bit n stands for step n.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Convolution, Plan

STREAM_COUNT = 6
# cuDNN's handle and workspace belong to this stream.
_CUDNN_STREAM = 0
_NO_STEP = -1


@dataclass(frozen=True)
class StreamAssignment:
    """Where and when one step runs."""

    stream: int
    #: The steps on other streams that it waits for.
    waits_for: tuple[int, ...]
    #: All steps that are sure to end before it starts.
    predecessors: int


@dataclass(frozen=True)
class Arena:
    """One block of device memory of `size` bytes, which holds all device buffers of a batch."""

    offsets: dict[Buffer, int]
    size: int
    batch_size: int


def assign_streams(plan: Plan) -> list[StreamAssignment]:
    """Return an assignment for each step of the plan."""
    assignments: list[StreamAssignment] = []
    writers: dict[Buffer, int] = {}
    last_steps = [_NO_STEP] * STREAM_COUNT

    def with_predecessors(step_index: int) -> int:
        return assignments[step_index].predecessors | (1 << step_index)

    for index, step in enumerate(plan.steps):
        dependencies = sorted({writers[buffer] for buffer in step.buffers if buffer in writers}, reverse=True)
        predecessors = 0
        for dependency in dependencies:
            predecessors |= with_predecessors(dependency)
        on_cudnn = isinstance(step, Convolution) and step.for_cudnn
        stream = _CUDNN_STREAM if on_cudnn else _best_stream(last_steps, predecessors)
        if last_steps[stream] != _NO_STEP:
            predecessors |= with_predecessors(last_steps[stream])
        waits_for = tuple(dependency for dependency in dependencies if assignments[dependency].stream != stream)
        assignments.append(StreamAssignment(stream, waits_for, predecessors))
        writers[step.buffers[0]] = index
        last_steps[stream] = index
    return assignments


def plan_memory(plan: Plan, assignments: Sequence[StreamAssignment], max_batch_size: int = 1, budget: int = 0) -> Arena:
    """Return an arena for as many frames as fit into `budget` bytes beside the constants, and for one at least."""
    frame_offsets = _place_intermediates(plan, assignments)
    frame_size = max(offset + buffer.batch_stride for buffer, offset in frame_offsets.items())
    batch_size = max(1, min(max_batch_size, budget // max(frame_size, 1)))
    offsets = {buffer: offset * batch_size for buffer, offset in frame_offsets.items()}
    size = frame_size * batch_size
    for buffer in plan.buffers:
        if buffer not in offsets and not buffer.on_host:
            offsets[buffer] = size
            size += buffer.allocation_size(batch_size)
    return Arena(offsets, size, batch_size)


def _best_stream(last_steps: list[int], predecessors: int) -> int:
    """Return a stream whose work has to end first anyway, or else an unused one, or else the longest idle."""
    awaited = [last for last in last_steps if last != _NO_STEP and predecessors & (1 << last)]
    return last_steps.index(max(awaited) if awaited else min(last_steps))


def _place_intermediates(plan: Plan, assignments: Sequence[StreamAssignment]) -> dict[Buffer, int]:
    """Return one frame's offsets. The largest buffers go first, each into the lowest gap that is free in its life."""
    users: dict[Buffer, int] = {}
    ended_before: dict[Buffer, int] = {}
    for index, (step, assignment) in enumerate(zip(plan.steps, assignments, strict=True)):
        for buffer in step.buffers:
            if buffer.data is None and not buffer.on_host and buffer is not plan.request:
                users[buffer] = users.get(buffer, 0) | (1 << index)
                ended_before.setdefault(buffer, assignment.predecessors)

    offsets: dict[Buffer, int] = {}
    for buffer in sorted(users, key=lambda buffer: -buffer.size):
        # Two buffers are live together unless all users of one are sure to end before the other is first written.
        # Coming earlier in the plan is not enough for that, since another stream may be behind.
        live = [
            other for other in offsets if users[other] & ~ended_before[buffer] and users[buffer] & ~ended_before[other]
        ]
        offset = 0
        for other in sorted(live, key=offsets.__getitem__):
            if offset + buffer.batch_stride <= offsets[other]:
                break
            offset = max(offset, offsets[other] + other.batch_stride)
        offsets[buffer] = offset
    return offsets
