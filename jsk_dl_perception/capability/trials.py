"""The stages of the check that run something: convolutions, and the user's model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..engines.base import GpuEngine, Options, Rows, sample
from ..engines.cpu import CpuEngine
from ..errors import InputError, RungError
from ..models.importers import import_model
from ..models.locate import locate
from ..models.model import Model
from .facts import Facts, Update
from .guard import Watched, blaming
from .probe import check_convolution

_OPTIONS = {"fp16": Options("fp16"), "fp32": Options("fp32"), "kernel": Options("fp32", use_cudnn=False)}
# FP16 moves a score by a few thousandths.
_SCORE_TOLERANCE = 0.05
_ENGINES: list[GpuEngine] = []


def _gpu(facts: Facts) -> GpuEngine:
    from ..engines.cuda.engine import CudaEngine

    if not _ENGINES:
        _ENGINES.append(CudaEngine(facts.index))
    return _ENGINES[0]


def convolve(stage: str, facts: Facts) -> Iterator[Update]:
    """Run the test convolutions of `cpu`, `kernel`, `fp32` or `fp16`."""
    check_convolution(CpuEngine() if stage == "cpu" else _gpu(facts), _OPTIONS.get(stage, Options()))
    yield {}


def model(facts: Facts) -> Iterator[Update]:
    """Run the model on the CPU, and then on each rung that has passed until one agrees with that."""
    try:
        loaded = import_model(locate(facts.model))
        on_cpu = Watched(CpuEngine().prepare(loaded, Options(cpu_threads=2)))
    except InputError:
        yield {"bad_model": True}
        raise
    yield {"model_rung": "cpu"}
    failures: list[str] = []
    for stage in (stage for stage in facts.trials_downward() if stage in facts.passed):
        options, engine = _OPTIONS[stage], _gpu(facts)
        try:
            with blaming(engine, f"on {options.rung}"):
                _compare(engine, options, loaded, on_cpu)
        except RungError as error:
            failures = list(dict.fromkeys([*failures, str(error)]))
            yield {"model_failures": failures}
        else:
            yield {"model_rung": options.rung}
            return


def _compare(engine: GpuEngine, options: Options, loaded: Model, on_cpu: Watched) -> None:
    on_gpu = Watched(engine.prepare(loaded, options))
    frame, query = sample()
    query = replace(query, score_thresh=0.001)
    # Boxes with nearly equal scores may change places, so only the ranked scores are compared.
    found, expected = (_scores(runner.run(frame, query), query.max_detections) for runner in (on_gpu, on_cpu))
    if abs(found[0] - expected[0]) > _SCORE_TOLERANCE or np.median(np.abs(found - expected)) > _SCORE_TOLERANCE:
        raise ArithmeticError(f"its scores differ from the CPU's by up to {np.abs(found - expected).max():.2f}")


def _scores(rows: Rows, count: int) -> Rows:
    return np.pad(rows[:, 4], (0, count - len(rows)))
