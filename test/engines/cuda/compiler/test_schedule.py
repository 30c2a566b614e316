"""The assignment of steps to streams, and of buffers to memory."""

from itertools import pairwise

from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.schedule import assign_streams, plan_memory
from support.networks import Network


def buffers_of(steps):
    return {buffer for step in steps for buffer in step.buffers}


def test_buffers_share_memory_only_if_they_are_never_live_together():
    net = Network(size=(64, 64))
    x = first = net.conv(net.image, 3, 32)
    for _ in range(12):
        x = net.op("Relu", net.conv(x, 32, 32))
    plan = compile_model(net.values_as_boxes(net.conv(net.op("Add", x, first), 32, 4, strides=[16, 16])), "fp32")
    arena = plan_memory(plan, assign_streams(plan))
    assert arena.size < sum(buffer.size for buffer in arena.offsets) / 3
    for index in range(len(plan.steps)):
        live = buffers_of(plan.steps[: index + 1]) & buffers_of(plan.steps[index:])
        spans = sorted(
            (offset, buffer.size)
            for buffer, offset in arena.offsets.items()
            if buffer in live or buffer.data is not None
        )
        assert all(start + size <= following for (start, size), (following, _) in pairwise(spans))
        assert all(start % 256 == 0 for start, _ in spans)


def test_branches_run_side_by_side_and_never_share_memory():
    net = Network()
    stem = net.op("Relu", net.conv(net.image, 3, 8))

    def branch():
        x = net.op("Relu", net.conv(stem, 8, 8))
        x = net.op("Relu", net.conv(x, 8, 8))
        return net.conv(x, 8, 8)

    plan = compile_model(net.values_as_boxes(branch(), branch()), "fp16")
    assignments = assign_streams(plan)
    assert [assignment.stream for assignment in assignments[2:9]] == [0, 0, 0, 0, 1, 1, 1]
    assert assignments[6].waits_for == (2,)
    offsets = plan_memory(plan, assignments).offsets
    first_branch = {offsets[step.output] for step in plan.steps[3:6]}
    second_branch = {offsets[step.output] for step in plan.steps[6:9]}
    assert first_branch.isdisjoint(second_branch)
