"""Our fused attention beside cuDNN's, at the shapes of detectors, and how long cuDNN takes to build each plan.

    python benchmarks/attention.py

It needs a GPU of compute capability 8.0 or later. Each time is that of one call among twenty in a CUDA graph.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cupy
import numpy as np
from network import median_ms

from jsk_dl_perception.engines.backends import backend_named
from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.networks import Network

CALLS = 20
SCALE = 0.1


class Sizes(NamedTuple):
    heads: int
    queries: int
    keys: int
    depth: int
    has_mask: bool = False


LAYERS = {
    "RT-DETR's decoder": Sizes(8, 300, 300, 32),
    "RT-DETR's encoder": Sizes(8, 400, 400, 32),
    "DETR's encoder": Sizes(8, 1764, 1764, 32, has_mask=True),
    "DETR's cross attention": Sizes(8, 100, 1764, 32, has_mask=True),
    "ViT-B/32 at 768": Sizes(12, 577, 577, 64),
    "ViT-B/16 at 768": Sizes(12, 2305, 2305, 64),
}


def our_call(engine, sizes):
    net = Network(size=(sizes.keys, 1))
    features = net.op("Relu", net.conv(net.image, 3, sizes.heads * sizes.depth))
    keys = net.op("Reshape", features, [1, sizes.heads, sizes.depth, sizes.keys])
    values = net.op("Transpose", keys, perm=[0, 1, 3, 2])
    logits = net.op("Mul", net.op("MatMul", net.slice(values, 0, sizes.queries, axis=2), keys), SCALE)
    if sizes.has_mask:
        logits = net.op("Add", logits, net.normal(sizes.keys))
    result = net.op("MatMul", net.op("Softmax", logits, axis=-1), values)
    runner = engine.prepare(net.values_as_boxes(net.slice(result, 0, 1, axis=2)), backend_named("cuda-fp16"))
    (step,) = (step for step in runner._plan.steps if getattr(step, "kernel", "").startswith("attention"))
    return lambda: runner._graph_builder._run(step, batch_size=1)


def cudnn_call(engine, sizes):
    cudnn = engine._cudnn._cudnn
    handle = engine._cudnn._handle
    types = cudnn.data_type
    graph = cudnn.pygraph(
        handle=handle, io_data_type=types.HALF, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )

    def layout(rows):
        width = sizes.heads * sizes.depth
        return {"dim": [1, sizes.heads, rows, sizes.depth], "stride": [rows * width, sizes.depth, width, 1]}

    rows = {"q": sizes.queries, "k": sizes.keys, "v": sizes.keys}
    inputs = {name: graph.tensor(**layout(count)) for name, count in rows.items()}
    pairs = sizes.queries * sizes.keys
    if sizes.has_mask:
        inputs["bias"] = graph.tensor(dim=[1, 1, sizes.queries, sizes.keys], stride=[pairs, pairs, sizes.keys, 1])
    output, _ = graph.sdpa(**inputs, generate_stats=False, attn_scale=SCALE)
    output.set_output(True).set_dim(layout(sizes.queries)["dim"]).set_stride(layout(sizes.queries)["stride"])
    began = time.perf_counter()
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    print(f"  cuDNN builds its plan in {time.perf_counter() - began:.2f} s")

    values = np.random.default_rng(0).normal(size=max(pairs, sizes.keys * sizes.heads * sizes.depth))
    arrays = {tensor: cupy.asarray(values, np.float16) for tensor in (*inputs.values(), output)}
    workspace = cupy.empty(graph.get_workspace_size() + 1, np.uint8)
    execute = partial(graph.execute, handle=handle)
    return lambda: execute({tensor: array.data.ptr for tensor, array in arrays.items()}, workspace.data.ptr)


def microseconds(stream, call):
    cupy.cuda.Device().synchronize()
    with stream:
        call()
        stream.begin_capture()
        for _ in range(CALLS):
            call()
        return median_ms(stream.end_capture().launch) * 1000 / CALLS


def main():
    engine = CudaEngine(0)
    engine.load_libraries(backend_named("cudnn-fp16"))
    for name, sizes in LAYERS.items():
        print(f"{name}, {sizes}")
        ours, theirs = (
            microseconds(engine._gpu.loading_stream, make(engine, sizes)) for make in (our_call, cudnn_call)
        )
        print(f"  ours {ours:.1f} us, cuDNN {theirs:.1f} us")


if __name__ == "__main__":
    main()
