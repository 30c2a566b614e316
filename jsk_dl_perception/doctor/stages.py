"""The child process in which the doctor's stages run. A stage records what it finds, and raises if it fails.

Each stage imports its libraries itself, since any of them may be what is broken.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING

from jsk_dl_perception.doctor import nvidia
from jsk_dl_perception.doctor.error_kinds import ErrorKind, OutOfMemoryError, as_backend_errors, error_kind
from jsk_dl_perception.doctor.facts import STAGE_BACKENDS, FactRecorder, Facts
from jsk_dl_perception.engines.backends import CPU, Backend, EngineSpec, backend_named
from jsk_dl_perception.errors import BackendError, DetectorError, InputError, one_line
from jsk_dl_perception.processes import Reporter

if TYPE_CHECKING:
    from jsk_dl_perception.engines.base import Engine


@cache
def _engine(spec: EngineSpec, index: int) -> "Engine":
    engine: Engine = spec.import_class()(index)
    return engine


def _import_numpy(_: FactRecorder) -> None:
    import_module("numpy")


def _import_ros(recorder: FactRecorder) -> None:
    try:
        for name in ("rclpy.node", "vision_msgs.msg", "diagnostic_msgs.msg"):
            import_module(name)
    except ModuleNotFoundError as error:
        recorder.record(missing_ros_module=error.name or "")
        raise


def _test_cpu(recorder: FactRecorder) -> None:
    for name in ("numpy", "cv2", "PIL", "onnx", "onnxruntime"):
        recorder.record(importing=name)
        import_module(name)
    _test_backend(CPU, recorder)


def _test_backend(backend: Backend, recorder: FactRecorder) -> None:
    from jsk_dl_perception.doctor.self_test import check_convolution

    check_convolution(_engine(backend.engine, recorder.facts.index), backend)


def _test_model(recorder: FactRecorder) -> None:
    """Run the user's model on the CPU, and then on each working back end until one agrees with that."""
    from jsk_dl_perception.doctor.runtime_checks import GuardedRunner
    from jsk_dl_perception.doctor.self_test import check_model
    from jsk_dl_perception.engines.cpu import CpuRunner
    from jsk_dl_perception.models.loading import import_model
    from jsk_dl_perception.models.locate import resolve_model

    try:
        model = import_model(resolve_model(recorder.facts.model))
        on_cpu = GuardedRunner(CpuRunner(model, threads=2))
    except InputError:
        recorder.record(bad_model=True)
        raise
    recorder.record(model_rung=CPU.name)

    for name in recorder.facts.working_gpu_backends():
        if name in recorder.facts.model_failures:
            continue
        recorder.record(model_trying=name)
        backend = backend_named(name)
        engine = _engine(backend.engine, recorder.facts.index)
        try:
            with as_backend_errors(engine, "it fails"):
                check_model(GuardedRunner(engine.prepare(model, backend)), on_cpu, model.canvas.size)
        except BackendError as error:
            if isinstance(error, OutOfMemoryError):
                recorder.record(error_kinds={**recorder.facts.error_kinds, "model": ErrorKind.OUT_OF_MEMORY})
            recorder.record(model_failures={**recorder.facts.model_failures, name: str(error)}, model_trying="")
        else:
            recorder.record(model_rung=name, model_trying="")
            return


def _test_cv_bridge(recorder: FactRecorder) -> None:
    if find_spec("cv_bridge") is None:
        return
    recorder.record(has_cv_bridge=True)
    # Importing it proves little: it loads its compiled part only to convert.
    pixel = SimpleNamespace(width=1, height=1, step=3, encoding="rgb8", is_bigendian=0, data=bytes([1, 2, 3]))
    converted = import_module("cv_bridge").CvBridge().imgmsg_to_cv2(pixel, "bgr8").tolist()
    if converted != [[[3, 2, 1]]]:
        raise ArithmeticError(f"it turns the rgb8 pixel [1, 2, 3] into {converted} in bgr8")


_STAGES: dict[str, Callable[[FactRecorder], None]] = {
    "python": _import_numpy,
    "ros": _import_ros,
    "cpu": _test_cpu,
    "driver": nvidia.start_driver,
    "device": nvidia.open_device,
    "cuda": nvidia.load_cuda,
    "cudnn": nvidia.load_cudnn,
    **{stage: partial(_test_backend, backend) for stage, backend in STAGE_BACKENDS.items()},
    "model": _test_model,
    "cv_bridge": _test_cv_bridge,
}


def _run_stage(stage: str, recorder: FactRecorder) -> bool:
    """Run a stage, record how it has ended, and return whether it has passed."""
    try:
        _STAGES[stage](recorder)
        facts = replace(recorder.facts, passed=[*recorder.facts.passed, stage])
    except BaseException as error:
        # Our own messages need no name of a class in front.
        prefix = "" if isinstance(error, DetectorError | ArithmeticError) else f"{type(error).__name__}: "
        facts = recorder.facts.with_error(stage, prefix + one_line(error), error_kind(error))
    recorder.record_all(replace(facts, libraries=sorted({*facts.libraries, *nvidia.loaded_libraries()})))
    return stage not in facts.errors


def main(reporter_argument: str, known_facts: str, *stages: str) -> None:
    """Run the stages in turn, and end at the first that fails, since it may have left the process unusable."""
    reporter = Reporter(reporter_argument)
    recorder = FactRecorder(
        Facts.from_fields(json.loads(known_facts)), on_change=lambda facts: reporter.send({"facts": asdict(facts)})
    )
    for stage in stages:
        if recorder.facts.can_run(stage):
            reporter.send({"stage": stage})
            if not _run_stage(stage, recorder):
                break
    else:
        reporter.send({"done": True})
    # Tearing CUDA down could hang.
    os._exit(0)
