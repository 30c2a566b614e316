"""Fault injection in a worker's engine. All else is real: the processes, the supervisor, the self-test and the clients.

On a GPU the real engine is wrapped. Without one, the CPU engine stands in for it, so that CI tests the fallback too.
"""

import json
import os
import sys
import threading
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

SERVER = "jsk_dl_perception.worker.server.main"
SPARE = "jsk_dl_perception.worker.server.spare"
SUPERVISOR = "jsk_dl_perception.worker.supervisor.main"
STAGES = "jsk_dl_perception.doctor.stages"
CUDA_ENGINE = "jsk_dl_perception.engines.cuda.runtime.engine"
SITECUSTOMIZE = """
import sys
if set(sys.orig_argv) & {modules!r}:
    from support import sabotage
    sabotage.install({folder!r}, real={real})
"""
ILLEGAL_ADDRESS_KERNEL = 'extern "C" __global__ void stray(int* nowhere) { *nowhere = 1; }'
SELF_TEST_CANVAS = (8, 8)
NO_INJECTION = "{}"


class Saboteur:
    """The test's side. Workers that are started with `path` on PYTHONPATH obey it, through files in its folder."""

    def __init__(self, folder, real):
        self.folder = Path(folder)
        self.real = real
        self.path = f"{folder}{os.pathsep}{Path(__file__).parents[1]}"
        hook = SITECUSTOMIZE.format(modules={SERVER, SPARE, SUPERVISOR, STAGES}, folder=str(folder), real=real)
        (self.folder / "sitecustomize.py").write_text(hook)
        if not real:
            (self.folder / "cupy.py").touch()
        self.clear()

    def inject(self, fault, backends="", when="frame", once=False, classes=None):
        """Make runners fail. The faults are listed in `FaultyRunner`.

        `backends` is how their names start. `when` is `test` (the self-test), `load`, `frame`, or `batch` for the
        batches that are prepared after a fault. `classes` picks one model by its number of classes.
        """
        injection = {"fault": fault, "backends": backends, "when": when, "once": once, "classes": classes}
        _replace_text(self.folder / "injection", json.dumps(injection))

    def clear(self):
        """Inject no more faults."""
        _replace_text(self.folder / "injection", NO_INJECTION)

    def has_struck(self):
        """Return whether the fault that was injected with `once` has happened."""
        return (self.folder / "injection").read_text() == NO_INJECTION

    def prepared(self):
        """Return the input size of each model that the engine has prepared."""
        return [tuple(map(int, line.split())) for line in (self.folder / "prepared").read_text().splitlines()]

    def compiled(self):
        """Return the back end of each model that the engine has compiled, but for the self-test's."""
        return (self.folder / "compiled").read_text().split()

    def batches(self):
        """Return the number of frames in each batch that has run."""
        return list(map(int, (self.folder / "batches").read_text().split()))

    def shorten_waits(self, monkeypatch, seconds):
        """Set the first back-off, in this process and in the supervisors."""
        monkeypatch.setattr("jsk_dl_perception.worker.faults._FIRST_WAIT_SECONDS", seconds)
        _replace_text(self.folder / "wait", str(seconds))


def _replace_text(path, text):
    """Write a file in one step, since another thread or process may be reading it."""
    temporary = path.with_suffix(f".{threading.get_native_id()}")
    temporary.write_text(text)
    temporary.replace(path)


def install(folder, real):
    """Patch this child process. `sitecustomize` calls it at startup."""
    folder = Path(folder)
    if (folder / "wait").exists():
        from jsk_dl_perception.worker import faults

        faults._FIRST_WAIT_SECONDS = float((folder / "wait").read_text())
    is_gpu_worker = {SERVER, SPARE} & set(sys.orig_argv) and "cpu" not in sys.orig_argv
    is_doctor_with_model = STAGES in sys.orig_argv and "model" in sys.orig_argv
    if not (is_gpu_worker or (real and is_doctor_with_model)):
        return
    if real:
        __import__(CUDA_ENGINE)
    else:
        sys.modules[CUDA_ENGINE] = SimpleNamespace(CudaEngine=stand_in_class())

    class FaultyEngine(sys.modules[CUDA_ENGINE].CudaEngine):
        def compile(self, model, backend):
            if model.canvas.size != SELF_TEST_CANVAS:
                with (folder / "compiled").open("a") as file:
                    print(backend.name, file=file)
            return super().compile(model, backend)

        def prepare(self, model, backend, cpu_threads=1, defer_batches=False):
            runner = super().prepare(model, backend, cpu_threads, defer_batches)
            with (folder / "prepared").open("a") as file:
                print(*model.canvas.size, file=file)
            return FaultyRunner(runner, self, folder, model)

    sys.modules[CUDA_ENGINE].CudaEngine = FaultyEngine


def stand_in_class():
    """Return a CPU engine that passes for a GPU with tensor cores."""
    from jsk_dl_perception.engines.backends import TENSOR_CORES
    from jsk_dl_perception.engines.base import MAX_BATCH_SIZE
    from jsk_dl_perception.engines.cpu import CpuEngine, CpuRunner
    from jsk_dl_perception.engines.cuda.compiler.lowering import fixed_canvas_size

    class StandInRunner(CpuRunner):
        def add_batch_size(self):
            if self.capacity == MAX_BATCH_SIZE:
                return False
            self.capacity += 1
            return True

    class StandIn(CpuEngine):
        has_sticky_error = False

        @staticmethod
        def preload(backend):
            pass

        def compile(self, model, backend):
            # The CPU never calls `padded`, which cannot be pickled.
            return replace(model, padded=model.padded and dict)

        def resolve(self, backend):
            return backend.resolve(TENSOR_CORES)

        def prepare(self, model, backend, cpu_threads=1, defer_batches=False):
            runner = StandInRunner(model, cpu_threads)
            backend = self.resolve(backend)
            runner.backend = replace(
                runner.backend,
                device="cuda:0",
                precision=backend.precision,
                name=backend.name,
                only_size=fixed_canvas_size(model),
            )
            runner.capacity = 1 if defer_batches else MAX_BATCH_SIZE
            return runner

        def check_health(self):
            if self.has_sticky_error:
                raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")

    return StandIn


class FaultyRunner:
    """Wraps a runner, and fails as the saboteur has asked."""

    def __init__(self, runner, engine, folder, model):
        self.backend = runner.backend
        self._runner = runner
        self._engine = engine
        self._folder = folder
        self._class_count = model.class_count
        self._phase = "test" if model.canvas.size == SELF_TEST_CANVAS else "load"

    @property
    def capacity(self):
        return self._runner.capacity

    def add_batch_size(self):
        self._fail(self._take_fault("batch"))
        return self._runner.add_batch_size()

    def run(self, frame, params):
        return self.run_batch([(frame, params)])[0]

    def run_batch(self, jobs, upcoming=()):
        if self._phase == "frame":
            with (self._folder / "batches").open("a") as file:
                print(len(jobs), file=file)
        fault = self._take_fault(self._phase)
        self._fail(fault)
        results = self._runner.run_batch(jobs, upcoming)
        if hasattr(self._engine, "has_sticky_error"):
            # The stand-in has the worker serve its connections during a batch, as a GPU does.
            list(islice(upcoming, 10))
        self._phase = "frame"
        if fault == "nonsense":
            for result in results:
                result.rows["box"] *= 0.5
        return results

    def _fail(self, fault):
        from jsk_dl_perception.engines.base import NotFiniteError

        if fault == "crash":
            os.abort()
        if fault == "hang":
            time.sleep(1000)
        if fault == "error":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        if fault == "memory":
            raise MemoryError("Out of memory allocating 1,000 bytes")
        if fault == "nan":
            raise NotFiniteError(self.backend.precision)
        if fault == "illegal address":
            self._access_illegal_address()
        if fault == "slow":
            time.sleep(1.2)

    def _take_fault(self, phase):
        """Return the fault that is meant for this batch, or None."""
        path = self._folder / "injection"
        injection = json.loads(path.read_text())
        if injection.get("when") != phase or injection["classes"] not in (None, self._class_count):
            return None
        if not self.backend.name.startswith(injection["backends"]):
            return None
        if injection["once"]:
            _replace_text(path, NO_INJECTION)
        return injection["fault"]

    def _access_illegal_address(self):
        if hasattr(self._engine, "has_sticky_error"):
            self._engine.has_sticky_error = True
            self._engine.check_health()
        import cupy
        import numpy

        # The frame that follows on the same stream is what meets the error.
        with self._engine._gpu.serving_stream:
            cupy.RawKernel(ILLEGAL_ADDRESS_KERNEL, "stray")((1,), (1,), (numpy.uint64(8),))
