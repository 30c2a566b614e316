"""Faults on demand in a worker's engine. All else is real: processes, supervisor, gate and clients.

On a GPU the real engine is wrapped. Without one, the CPU engine stands in for it, so that CI walks the ladder too.
"""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

HOOK = """
import sys
if any(word.startswith(("jsk_dl_perception.worker.", "jsk_dl_perception.doctor.")) for word in sys.orig_argv):
    from support import sabotage
    sabotage.install({folder!r}, {real})
"""
ENGINE = "jsk_dl_perception.engines.cuda.runtime.engine"
ILLEGAL = 'extern "C" __global__ void stray(int* nowhere) { *nowhere = 1; }'


class Saboteur:
    """The test's side. Workers started with `path` on PYTHONPATH obey it."""

    def __init__(self, folder, real):
        self.folder = Path(folder)
        self.real = real
        self.path = f"{folder}{os.pathsep}{Path(__file__).parents[1]}"
        (self.folder / "sitecustomize.py").write_text(HOOK.format(folder=str(folder), real=real))
        if not real:
            (self.folder / "cupy.py").touch()
        self.heal()

    def spoil(self, fault, rungs="", when="frame", once=False, classes=None):
        """`when` is `test`, `load` or `frame`; `rungs` is how their names start; `classes` picks one model."""
        self._write({"fault": fault, "rungs": rungs, "when": when, "once": once, "classes": classes})

    def heal(self):
        self._write({})

    def prepared(self):
        """The input size of each model that the engine has prepared."""
        return [tuple(map(int, line.split())) for line in (self.folder / "prepared").read_text().splitlines()]

    def batches(self):
        """The number of frames in each batch that has run."""
        return list(map(int, (self.folder / "batches").read_text().split()))

    def shorten_waits(self, monkeypatch, seconds):
        monkeypatch.setattr("jsk_dl_perception.worker.faults._FIRST_WAIT_SECONDS", seconds)
        (self.folder / "wait").write_text(str(seconds))

    def _write(self, order):
        (self.folder / "next").write_text(json.dumps(order))
        (self.folder / "next").replace(self.folder / "order")


def install(folder, real):
    if os.path.exists(f"{folder}/wait"):
        from jsk_dl_perception.worker import faults

        faults._FIRST_WAIT_SECONDS = float(Path(folder, "wait").read_text())
    role = sys.orig_argv[2].removesuffix(".main").rpartition(".")[2]
    if not (
        (role == "server" and "cpu" not in sys.orig_argv) or (role == "stages" and real and "model" in sys.orig_argv)
    ):
        return
    from jsk_dl_perception.engines.cpu import CpuEngine
    from jsk_dl_perception.engines.cuda.compiler.lowering import only_size

    class StandIn(CpuEngine):
        poisoned = False

        def __init__(self, _):
            pass

        def settle(self, options):
            return replace(options, precision="fp16") if options.precision == "auto" else options

        def start_cudnn(self):
            pass

        def prepare(self, model, options):
            runner = super().prepare(model, options)
            options = self.settle(options)
            runner.backend = replace(runner.backend, device="cuda:0", precision=options.precision, rung=options.rung)
            runner.backend = replace(runner.backend, only_size=only_size(model))
            runner.capacity = 8
            return runner

        def verify(self):
            if self.poisoned:
                raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")

    if real:
        __import__(ENGINE)
    else:
        sys.modules[ENGINE] = SimpleNamespace(CudaEngine=StandIn)

    class Spoilt(sys.modules[ENGINE].CudaEngine):
        def prepare(self, model, options):
            runner = super().prepare(model, options)
            with open(f"{folder}/prepared", "a") as file:
                print(*model.canvas.size, file=file)
            return Runner(runner, self, Path(folder, "order"), model)

    sys.modules[ENGINE].CudaEngine = Spoilt


class Runner:
    def __init__(self, runner, engine, order, model):
        self.backend = runner.backend
        self._runner = runner
        self._engine = engine
        self._order = order
        self._classes = model.class_count
        self._when = "test" if model.canvas.size == (8, 8) else "load"
        self.capacity = runner.capacity

    def run(self, frame, query):
        return self.run_batch([(frame, query)])[0]

    def run_batch(self, jobs):
        if self._when == "frame":
            with self._order.with_name("batches").open("a") as file:
                print(len(jobs), file=file)
        order = json.loads(self._order.read_text())
        meant = order.get("when") == self._when and order["classes"] in (None, self._classes)
        fault = order["fault"] if meant and self.backend.rung.startswith(order["rungs"]) else None
        if fault and order["once"]:
            self._order.write_text("{}")
        if fault == "crash":
            os.abort()
        if fault == "hang":
            time.sleep(1000)
        if fault == "error":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        if fault == "memory":
            raise MemoryError("Out of memory allocating 1,000 bytes")
        if fault == "nan":
            from jsk_dl_perception.engines.base import NotFiniteError

            raise NotFiniteError(self.backend.precision)
        if fault == "illegal address":
            self._poison()
        if fault == "slow":
            time.sleep(1.2)
        results = self._runner.run_batch(jobs)
        self._when = "frame"
        for rows in results:
            rows["box"] *= 0.5 if fault == "nonsense" else 1
        return results

    def _poison(self):
        if hasattr(self._engine, "poisoned"):
            self._engine.poisoned = True
            self._engine.verify()
        import cupy
        import numpy

        # The frame that follows on the same stream is what meets the error.
        with self._engine._gpu.serving:
            cupy.RawKernel(ILLEGAL, "stray")((1,), (1,), (numpy.uint64(8),))
