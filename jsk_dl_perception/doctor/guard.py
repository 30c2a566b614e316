"""Distrust of a GPU: what its errors mean, and whether a loaded model still gives the answers that it gave."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from jsk_dl_perception.engines.base import DetectionParams, GpuEngine, Job, NotFiniteError, Result, Runner, sample_job
from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, InputError, one_line
from jsk_dl_perception.images.encodings import Frame

# An audit takes a hundredth of the GPU's time at most.
_AUDIT_SECONDS = 1.0
_AUDIT_SHARE = 0.01


class BrokenGpuError(BaseException):
    """This process can no longer be trusted with the GPU. No handler for ordinary errors may keep it alive."""


class OutOfMemoryError(GpuUnavailableError):
    """There is no room, and a lower rung would need no less."""


@contextmanager
def blaming(engine: GpuEngine, what: str, *, stack: bool = False) -> Iterator[None]:
    """Sort the libraries' many kinds of error into those that end the process and those that fail a rung."""
    try:
        yield
    except (InputError, BackendError):
        raise
    except Exception as error:
        try:
            engine.verify()
        except Exception as sticky:
            raise BrokenGpuError(one_line(sticky)) from None
        detail = one_line(error)
        if isinstance(error, MemoryError) or "out of memory" in detail.lower():
            raise OutOfMemoryError(f"{what} for lack of memory: {detail}", stack=stack) from None
        raise BackendError(f"{what}: {detail}", stack=stack) from None


class Watched:
    """A runner that has passed a first frame, which also does the allocating that a real frame should not wait for."""

    def __init__(self, runner: Runner) -> None:
        self.backend = runner.backend
        self._runner = runner
        self._sample = sample_job()
        self.capacity = runner.capacity
        #: The longest that a frame has taken, in seconds.
        self.slowest = 0.0
        try:
            (self._expected,) = self._timed([self._sample])
        except NotFiniteError:
            # A box that overflows does no harm while it scores too low to be reported.
            self._sample = self._sample[0], replace(self._sample[1], score_thresh=0.5)
            (self._expected,) = self._timed([self._sample])

    def run(self, frame: Frame, query: DetectionParams) -> Result:
        """The frame's detections. Raises DetectorError if it has none."""
        return self._run_batch([(frame, query)])[0]

    def run_each(self, jobs: Sequence[Job]) -> Sequence[Result | DetectorError]:
        """Each frame's detections, or why it has none. A frame that fails does not take its batch with it."""
        try:
            return self._run_batch(jobs)
        except DetectorError as error:
            if len(jobs) == 1:
                # Its traceback would keep the frame's memory.
                error.__context__ = None
                return [error.with_traceback(None)]
        return [self.run_each([job])[0] for job in jobs]

    def _run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        try:
            return self._timed(jobs)
        except DetectorError:
            raise
        except Exception as error:
            raise DetectorError(f"a frame failed: {type(error).__name__}: {one_line(error)}") from None

    def audit(self) -> None:
        """The CPU is taken at its word."""

    def _timed(self, jobs: Sequence[Job]) -> list[Result]:
        began = time.monotonic()
        rows = self._runner.run_batch(jobs)
        self.slowest = max(self.slowest, (time.monotonic() - began) / len(jobs))
        return rows


class WatchedOnGpu(Watched):
    """The first frame is run again from time to time. Its kernels are deterministic, so the answer must not change."""

    def __init__(self, engine: GpuEngine, runner: Runner) -> None:
        super().__init__(runner)
        self._engine = engine
        self._failed = f"a frame failed on {runner.backend.rung}"
        self._audit_at = time.monotonic() + _AUDIT_SECONDS

    def _run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        """Raises BackendError if a lower rung may do better."""
        try:
            with blaming(self._engine, self._failed):
                return self._timed(jobs)
        except OutOfMemoryError as error:
            # Only this frame was too large.
            raise DetectorError(str(error)) from None

    def audit(self) -> None:
        """Raise BrokenGpuError if an audit is due and fails."""
        began = time.monotonic()
        if began < self._audit_at:
            return
        try:
            found = self.run(*self._sample)
        except DetectorError as error:
            raise BrokenGpuError(f"the GPU now fails a test frame: {error}") from None
        if found.shape != self._expected.shape or not all(
            np.allclose(found[name], self._expected[name], rtol=0.01, atol=1e-3) for name in found.dtype.names or ()
        ):
            raise BrokenGpuError("the GPU's answer to a test frame has changed")
        self._audit_at = began + max(_AUDIT_SECONDS, (time.monotonic() - began) / _AUDIT_SHARE)
