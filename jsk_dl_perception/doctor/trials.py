"""The stages of the check that run something: convolutions, and the user's model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from jsk_dl_perception.doctor.facts import Facts, Update
from jsk_dl_perception.doctor.guard import Watched, blaming
from jsk_dl_perception.doctor.probe import check_agreement, check_convolution
from jsk_dl_perception.engines.base import EngineOptions, GpuEngine, sample_job
from jsk_dl_perception.engines.cpu import CpuEngine
from jsk_dl_perception.engines.cuda.runtime.libraries import open_kernel_cache
from jsk_dl_perception.errors import BackendError, InputError
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model

_OPTIONS = {
    "fp16": EngineOptions("fp16"),
    "fp32": EngineOptions("fp32"),
    "kernel": EngineOptions("fp32", use_cudnn=False),
}
_CANDIDATES = 300


@cache
def _gpu(index: int) -> GpuEngine:
    open_kernel_cache()
    from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

    return CudaEngine(index)


def convolve(stage: str, facts: Facts) -> Iterator[Update]:
    """Run the test convolutions of `cpu`, `kernel`, `fp32` or `fp16`."""
    check_convolution(CpuEngine() if stage == "cpu" else _gpu(facts.index), _OPTIONS.get(stage, EngineOptions()))
    yield {}


def model(facts: Facts) -> Iterator[Update]:
    """Run the model on the CPU, and then on each rung that has passed until one agrees with that."""
    try:
        loaded = import_model(resolve_model(facts.model))
        on_cpu = Watched(CpuEngine().prepare(loaded, EngineOptions(cpu_threads=2)))
    except InputError:
        yield {"bad_model": True}
        raise
    yield {"model_rung": "cpu"}
    failures = facts.model_failures
    for stage in (stage for stage in facts.trials_downward() if stage in facts.passed):
        options = _OPTIONS[stage]
        if options.rung in failures:
            continue
        yield {"model_trying": options.rung}
        try:
            with blaming(_gpu(facts.index), "it fails"):
                on_gpu = Watched(_gpu(facts.index).prepare(loaded, options))
                frame, query = sample_job()
                expected = on_cpu.run(frame, replace(query, max_detections=_CANDIDATES))
                check_agreement(on_gpu.run(frame, query), expected, query.max_detections, max(loaded.canvas.size))
        except BackendError as error:
            failures = {**failures, options.rung: str(error)}
            yield {"model_failures": failures, "model_trying": ""}
        else:
            yield {"model_rung": options.rung, "model_trying": ""}
            return
