"""The checks around a loaded model: a failed frame costs only itself, and a GPU must keep giving the same answer."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jsk_dl_perception.doctor.error_kinds import BrokenGpuError, OutOfMemoryError, as_backend_errors
from jsk_dl_perception.engines.base import DetectionParams, Engine, Job, NotFiniteError, Result, Runner, sample_job
from jsk_dl_perception.errors import DetectorError, one_line
from jsk_dl_perception.images.encodings import Frame

# The sample frame is run again at most once a second, and takes a hundredth of the GPU's time at most.
_RECHECK_SECONDS = 1.0
_RECHECK_SHARE = 0.01


class GuardedRunner:
    """Wraps a runner to time its frames, and to turn its errors into DetectorErrors.

    It runs a sample frame at once, which also does the allocating that a real frame should not wait for.
    """

    def __init__(self, runner: Runner) -> None:
        self.backend = runner.backend
        self.capacity = runner.capacity
        #: The longest that a frame has taken.
        self.slowest_seconds = 0.0
        self._runner = runner
        frame, params = sample_job()
        try:
            (self._sample_result,) = self._run_timed([(frame, params)])
        except NotFiniteError:
            # A box that overflows does no harm while it scores too low to be reported.
            params = replace(params, score_thresh=0.5)
            (self._sample_result,) = self._run_timed([(frame, params)])
        self._sample_job = (frame, params)

    def run(self, frame: Frame, params: DetectionParams) -> Result:
        """Return the frame's detections. Raises DetectorError if it fails."""
        return self._run_batch([(frame, params)])[0]

    def run_each(self, jobs: Sequence[Job]) -> Sequence[Result | DetectorError]:
        """Return each frame's detections or its error. A frame that fails does not take its batch with it."""
        try:
            return self._run_batch(jobs)
        except DetectorError as error:
            if len(jobs) == 1:
                # Its traceback would keep the frame's memory.
                error.__context__ = None
                return [error.with_traceback(None)]
        return [self.run_each([job])[0] for job in jobs]

    def recheck_if_due(self) -> None:
        """Do nothing: this runner is trusted."""

    def _run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        try:
            return self._run_timed(jobs)
        except DetectorError:
            raise
        except Exception as error:
            raise DetectorError(f"a frame failed: {type(error).__name__}: {one_line(error)}") from None

    def _run_timed(self, jobs: Sequence[Job]) -> list[Result]:
        started = time.monotonic()
        results = self._runner.run_batch(jobs)
        self.slowest_seconds = max(self.slowest_seconds, (time.monotonic() - started) / len(jobs))
        return results


class RecheckedRunner(GuardedRunner):
    """Also runs the sample frame again from time to time. The kernels are deterministic, so its result must stay."""

    def __init__(self, engine: Engine, runner: Runner) -> None:
        super().__init__(runner)
        self._engine = engine
        self._what_failed = f"a frame failed on {runner.backend.name}"
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def recheck_if_due(self) -> None:
        """Run the sample frame if it is due. Raises BrokenGpuError if it fails or its result has changed."""
        started = time.monotonic()
        if started < self._recheck_at:
            return
        try:
            result = self.run(*self._sample_job)
        except DetectorError as error:
            raise BrokenGpuError(f"the GPU now fails a test frame: {error}") from None
        if not _nearly_equal(result, self._sample_result):
            raise BrokenGpuError("the GPU's answer to a test frame has changed")
        self._recheck_at = started + max(_RECHECK_SECONDS, (time.monotonic() - started) / _RECHECK_SHARE)

    def _run_batch(self, jobs: Sequence[Job]) -> list[Result]:
        """Run the frames. Raises BackendError if a lower back end may do better."""
        try:
            with as_backend_errors(self._engine, self._what_failed):
                return self._run_timed(jobs)
        except OutOfMemoryError as error:
            # Only this frame was too large.
            raise DetectorError(str(error)) from None


def _nearly_equal(result: Result, expected: Result) -> bool:
    if result.shape != expected.shape:
        return False
    return all(np.allclose(result[name], expected[name], rtol=0.01, atol=1e-3) for name in result.dtype.names or ())
