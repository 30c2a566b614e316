"""Which steps may run side by side. One frame's layers are too small to fill a GPU, so branches share it."""

from dataclasses import dataclass

from .plan import Buffer, Convolution, Plan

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
