"""The checks that an engine gives right results: against the CPU at every start, and again while it serves frames."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import cast

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from jsk_dl_perception.doctor.error_kinds import BrokenGpuError, OutOfMemoryError, WrongValuesError, as_backend_errors
from jsk_dl_perception.doctor.gather import SELF_TEST_SECONDS
from jsk_dl_perception.engines.backends import Backend, EngineSpec
from jsk_dl_perception.engines.base import (
    DetectionParams,
    Engine,
    GpuEngine,
    GpuRunner,
    Job,
    NotFiniteError,
    Runner,
    Upcoming,
    sample_job,
)
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, one_line
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise

# The sample frame is run again at most once a second, and takes a hundredth of the GPU's time at most.
_RECHECK_SECONDS = 1.0
_RECHECK_SHARE = 0.01

#: Called before a task that may crash or hang, with its description and the seconds that it may take. It raises
#: BackendError for a task that has done so too often.
BeginTask = Callable[[str, float], None]

_SIDE = 8
# The second convolution's sums are so long that it goes to cuDNN, while in FP16 the first takes our own kernel.
_HIDDEN_CHANNELS = 512
_OUTPUT_CHANNELS = 16
_BOX_COUNT = _SIDE * _SIDE * _OUTPUT_CHANNELS // 4
# A share of the largest value. FP16 is off by about a thousandth, and a broken library by far more.
_CONVOLUTION_TOLERANCE = 0.01

# How many of the CPU's boxes a real model's boxes are looked for in, and how near a match must be.
_CPU_CANDIDATES = 300
_BOX_TOLERANCE = 0.03
_SCORE_TOLERANCE = 0.005
_RELATIVE_SCORE_TOLERANCE = 0.25


class GuardedRunner:
    """Wraps a runner to time its frames, and to turn its errors into DetectorErrors.

    It runs a sample frame at once, which also does the allocating that a real frame should not wait for.
    """

    def __init__(self, runner: Runner) -> None:
        self.backend = runner.backend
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

    @property
    def capacity(self) -> int:
        """The most frames in a batch, for now."""
        return self._runner.capacity

    def run(self, frame: Frame, params: DetectionParams) -> Result:
        """Return the frame's detections. Raises DetectorError if it fails."""
        return self._run_batch([(frame, params)])[0]

    def run_each(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> Sequence[Result | DetectorError]:
        """Return each frame's detections or its error. A frame that fails does not take its batch with it."""
        try:
            return self._run_batch(jobs, upcoming)
        except DetectorError as error:
            if len(jobs) == 1:
                # Its traceback would keep the frame's memory.
                error.__context__ = None
                return [error.with_traceback(None)]
        return [self.run_each([job])[0] for job in jobs]

    def recheck_if_due(self) -> None:
        """Do nothing: this runner is trusted."""

    def add_batch_size(self) -> bool:
        """Return False: this runner has all its batches from the start."""
        return False

    def _run_batch(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        try:
            return self._run_timed(jobs, upcoming)
        except DetectorError:
            raise
        except Exception as error:
            raise DetectorError(f"a frame failed: {type(error).__name__}: {one_line(error)}") from None

    def _run_timed(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        started = time.monotonic()
        results = self._runner.run_batch(jobs, upcoming)
        self.slowest_seconds = max(self.slowest_seconds, (time.monotonic() - started) / len(jobs))
        return results


class RecheckedRunner(GuardedRunner):
    """Also runs the sample frame again from time to time. The kernels are deterministic, so its result must stay."""

    def __init__(self, engine: Engine, runner: GpuRunner) -> None:
        super().__init__(runner)
        self._add_batch_size = runner.add_batch_size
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

    def add_batch_size(self) -> bool:
        """Prepare and check a batch of one more frame. Return False if there is to be none, or no room for it.

        Raises BrokenGpuError if it fails, since an earlier worker has passed the same check.
        """
        try:
            with as_backend_errors(self._engine, f"a batch failed on {self.backend.name}"):
                return self._add_batch_size()
        except OutOfMemoryError:
            return False
        except DetectorError as error:
            raise BrokenGpuError(str(error)) from None

    def _run_batch(self, jobs: Sequence[Job], upcoming: Upcoming = ()) -> list[Result]:
        """Run the frames. Raises BackendError if a lower back end may do better."""
        try:
            with as_backend_errors(self._engine, self._what_failed):
                return self._run_timed(jobs, upcoming)
        except OutOfMemoryError as error:
            # Only this frame was too large.
            raise DetectorError(str(error)) from None


def _nearly_equal(result: Result, expected: Result) -> bool:
    if len(result) != len(expected):
        return False
    names = result.rows.dtype.names or ()
    return all(np.allclose(result[name], expected[name], rtol=0.01, atol=1e-3) for name in names)


class CheckedEngine:
    """An engine that runs models only on the back ends on which a real convolution has come out right.

    The last resort is trusted: it has nothing to pass but the model's own first frame.
    """

    def __init__(self, spec: EngineSpec, index: int, begin_task: BeginTask) -> None:
        """Start the engine. Raises GpuUnavailableError if it cannot be started."""
        self.engine = _start_engine(spec, index, begin_task)
        self._begin_task = begin_task
        self._passed: set[Backend] = set()

    def test_backend(self, backend: Backend) -> Backend:
        """Test a back end, unless that has been done, and return it resolved. Raises BackendError if it fails."""
        backend = self.engine.resolve(backend)
        if backend.is_last_resort or backend in self._passed:
            return backend
        if backend.library:
            self._begin_task(f"starting {backend.library}", SELF_TEST_SECONDS)
            with as_backend_errors(self.engine, f"{backend.library} cannot be started", caused_by_machine=True):
                self.engine.load_libraries(backend)
        self._begin_task(f"testing {backend.name}", SELF_TEST_SECONDS)
        with as_backend_errors(self.engine, f"a test convolution failed on {backend.name}", caused_by_machine=True):
            check_convolution(self.engine, backend)
        self._passed.add(backend)
        return backend

    def compile(self, model: Model, backend: Backend) -> Model:
        """Compile a model for a GPU's back end from `test_backend`. Raises as `prepare` does."""
        with as_backend_errors(self.engine, f"the model failed on {backend.name}"):
            return cast(GpuEngine, self.engine).compile(model, backend)

    def prepare(self, model: Model, backend: Backend, cpu_threads: int, defer_batches: bool = False) -> GuardedRunner:
        """Make a model ready on a back end from `test_backend`. Raises BackendError if a lower one may do better."""
        if backend.is_last_resort:
            return GuardedRunner(self.engine.prepare(model, backend, cpu_threads))
        with as_backend_errors(self.engine, f"the model failed on {backend.name}"):
            runner = cast(GpuEngine, self.engine).prepare(model, backend, cpu_threads, defer_batches)
            return RecheckedRunner(self.engine, runner)


def preload(backend: Backend) -> None:
    """Do what can be done towards starting and testing a back end without touching the GPU."""
    engine_class = backend.engine.import_class()
    if not backend.is_last_resort:
        engine_class.preload(backend)
    _convolution_test()


def _start_engine(spec: EngineSpec, index: int, begin_task: BeginTask) -> Engine:
    if find_spec(spec.library_module) is None:
        raise GpuUnavailableError(f"{spec.library} is not installed", caused_by_machine=True, permanent=True)
    what_failed = f"{spec.library} cannot be imported"
    try:
        begin_task(f"starting {spec.title}", SELF_TEST_SECONDS)
        engine_class = spec.import_class()
        what_failed = f"{spec.title} cannot be started"
        engine: Engine = engine_class(index)
    except BackendError as error:
        raise GpuUnavailableError(str(error), caused_by_machine=True) from None
    except Exception as error:
        raise GpuUnavailableError(f"{what_failed}: {one_line(error)}", caused_by_machine=True) from None
    return engine


def convolution_model() -> Model:
    """Return a tiny model of two convolutions, which takes a frame through every part of an engine."""
    builder = Builder()
    random = np.random.default_rng(0)
    input_spec = InputSpec(size=(_SIDE, _SIDE), std=(255, 255, 255))
    tensor = normalise(builder, input_spec)
    for in_channels, out_channels in ((3, _HIDDEN_CHANNELS), (_HIDDEN_CHANNELS, _OUTPUT_CHANNELS)):
        weights = random.normal(0, in_channels**-0.5 / 2, (out_channels, in_channels, 3, 3))
        bias = random.normal(0, 0.3, out_channels)
        tensor = builder.op("Relu", builder.op("Conv", tensor, weights, bias, pads=[1, 1, 1, 1]))
    # The convolutions' values come out as boxes, and fixed scores keep them in order.
    boxes = builder.op("Reshape", tensor, [_BOX_COUNT, 4])
    scores = builder.constant(np.linspace(1, 0.5, _BOX_COUNT)[:, None])
    canvas = make_canvas(input_spec)
    return Model(finish_graph(builder, canvas, boxes, scores), canvas, class_count=1, nms_thresh=1.0)


@cache
def _convolution_test() -> tuple[Model, Job, Result]:
    """Return the model and the frame that test a back end, and the CPU's result for them."""
    model = convolution_model()
    params = DetectionParams(score_thresh=0, nms_thresh=1, max_detections=_BOX_COUNT)
    frame = Frame(np.random.default_rng(1).integers(0, 256, (_SIDE, _SIDE, 3), np.uint8), "bgr8")
    return model, (frame, params), CpuRunner(model, threads=1).run(frame, params)


def check_convolution(engine: Engine, backend: Backend) -> None:
    """Run real convolutions on a back end. Raises ArithmeticError unless the CPU agrees with them."""
    model, job, expected = _convolution_test()
    result = engine.prepare(model, backend).run(*job)
    if len(result) != len(expected):
        raise ArithmeticError(f"it gave {len(result)} rows in place of {len(expected)}")
    values = structured_to_unstructured(result.rows)
    expected_values = structured_to_unstructured(expected.rows)
    error = np.abs(values - expected_values).max() / np.abs(expected_values).max()
    # Written so that NaN fails.
    if not error <= _CONVOLUTION_TOLERANCE:
        raise WrongValuesError(f"it differs from the CPU's by {error:.0%}")


def check_model(runner: GuardedRunner, on_cpu: GuardedRunner, canvas_size: tuple[int, int]) -> None:
    """Run a real model on a sample frame. Raises ArithmeticError unless the CPU mainly agrees with it."""
    frame, params = sample_job()
    expected = on_cpu.run(frame, replace(params, max_detections=_CPU_CANDIDATES))
    check_agreement(runner.run(frame, params), expected, params.max_detections, max(canvas_size))


def check_agreement(result: Result, expected: Result, max_detections: int, canvas_side: int) -> None:
    """Raise ArithmeticError unless most of a model's best boxes are in the CPU's longer list.

    Rounding lets boxes of nearly equal score change places, so some may be missing.
    """
    expected_count = min(len(expected), max_detections)
    if len(result) < expected_count / 2:
        raise ArithmeticError(f"it gives {len(result)} boxes where the CPU gives {expected_count}")
    box_error = np.abs(result["box"][:, None] - expected["box"]).max(axis=2)
    score_error = np.abs(result["score"][:, None] - expected["score"])
    same_box = box_error <= _BOX_TOLERANCE * canvas_side
    same_score = score_error <= _SCORE_TOLERANCE + _RELATIVE_SCORE_TOLERANCE * expected["score"]
    unmatched = np.count_nonzero(~(same_box & same_score).any(axis=1))
    if unmatched > len(result) / 2:
        raise ArithmeticError(f"{unmatched} of its {len(result)} best boxes are not among the CPU's")
