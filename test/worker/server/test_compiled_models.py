"""A compiled model's way from one worker to the next."""

import socket
from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import fixed_canvas_size
from jsk_dl_perception.engines.cuda.runtime.compiled_model import CompiledModel
from jsk_dl_perception.worker.faults import FORGET_SECONDS
from jsk_dl_perception.worker.protocol import receive, send
from jsk_dl_perception.worker.server.compiled_models import Compiled, in_memory_file
from jsk_dl_perception.worker.supervisor.compiled_models import Action, CompiledModelStore, ModelMessage
from support.networks import Network


@pytest.mark.parametrize("padded", [False, True])
def test_the_file_holds_the_whole_plan_and_its_weights_are_read_in_place(padded):
    net = Network()
    model = net.values_as_boxes(net.conv(net.conv(net.image, 3, 16), 16, 8))
    if padded:
        graph = model.graph
        model = replace(model, canvas=replace(model.canvas, resize="short_side"), padded=lambda: graph)
    original = CompiledModel.of(model, "fp16", Hardware())
    copy, canvas, file = in_memory_file(Compiled(original, model.canvas))
    file.close()
    assert (canvas, fixed_canvas_size(copy), copy.graph.ByteSize()) == (model.canvas, fixed_canvas_size(model), 0)
    assert (copy.plan.source, copy.hardware) == (original.plan.source, original.hardware)
    pairs = list(zip(copy.plan.buffers, original.plan.buffers, strict=True))
    constants = [(ours.data, theirs.data) for ours, theirs in pairs if theirs.data is not None]
    assert len(constants) >= 4 and copy.plan.request in copy.plan.buffers
    assert all(np.array_equal(ours, theirs) and not ours.flags.writeable for ours, theirs in constants)


def test_a_model_is_given_out_once_and_not_long_after_its_worker(tmp_path):
    store = CompiledModelStore()
    worker, supervisor = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def tell(action, key, *descriptors):
        send(worker, ModelMessage(action, key, "cudnn-auto").encode(), descriptors)
        store.read_message(supervisor)

    def can_take(key):
        tell(Action.TAKE, key)
        _, files = receive(worker)
        return [file.close() for file in files] != []

    with worker, supervisor, (tmp_path / "model").open("w") as file:
        for key in ("early", "late"):
            tell(Action.LOADED, key, file.fileno())
        store.worker_ended(now=0)
        tell(Action.LOADED, "in use", file.fileno())
        store.drop_expired(FORGET_SECONDS - 1)
        assert can_take("early") and not can_take("early")
        store.drop_expired(FORGET_SECONDS + 1)
        assert not can_take("late") and can_take("in use")
