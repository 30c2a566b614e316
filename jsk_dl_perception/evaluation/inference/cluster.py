"""Run an evaluation on a Dask cluster, whose machines see the recordings and the model at the same paths.

In this module a worker is one of Dask's, and not the package's inference worker.
"""

import fcntl
import logging
import os
import socket
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import distributed

from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.doctor.gather import gather_facts
from jsk_dl_perception.errors import DetectorError, InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import (
    DetectorConfig,
    DetectorIdentity,
    DetectorInfo,
    FixedBackendDetector,
)
from jsk_dl_perception.evaluation.inference.executor import Outcomes, Value, result_or_error, run_recording
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import CATALOG
from jsk_dl_perception.models.names import BUILT_IN_NAMES
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.settings import ProcessorSettings
from jsk_dl_perception.worker.protocol import CODE_CHECKSUM, socket_path

_LOG = logging.getLogger(__name__)
_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 1
# Most of Dask's functions have no type annotations.
_dask: Any = distributed


class DaskExecutor:
    """An `Executor` with one Dask task for each recording. Dask runs a task again if its worker dies.

    Raises InputError for a bad address, and DetectorError if no scheduler answers there.
    """

    is_local = False

    def __init__(self, address: str) -> None:
        self._address = address
        # Dask logs a line for each connection and a traceback for each that breaks. The errors here say enough.
        logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
        try:
            self._client = _dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise InputError(
                f"--scheduler {address} is no address such as tcp://HOST:8786: {one_line(error)}"
            ) from None
        except (OSError, RuntimeError, TypeError) as error:
            raise DetectorError(f"no Dask scheduler answers at {address}: {one_line(error)}") from None
        if not self._client.nthreads():
            _LOG.warning("the cluster at %s has no workers yet; waiting for one", address)

    def load(self, config: DetectorConfig) -> DetectorInfo:
        """Load the model on one worker. Every other worker's detector must then have the same identity."""
        self._config = replace(config, settings=_with_absolute_paths(config.settings))
        with self._explaining_failures("loading the model"):
            info: DetectorInfo = self._submit(_load_info, self._config).result()
        self._identity = info.identity
        return replace(info, model=config.settings.model)

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""
        return self._distribute(partial(_detect, self._config, self._identity, topic), recordings)

    def map(self, task: Callable[[Recording], Value], recordings: Sequence[Recording]) -> Outcomes[Value]:
        """Run a task that needs no model on each recording."""
        return self._distribute(partial(result_or_error, task), recordings)

    def close(self) -> None:
        """Disconnect. Dask drops the tasks that have not begun."""
        with suppress(Exception):
            self._client.close(timeout=_CLOSE_SECONDS)

    def _submit(self, task: Callable[[Any], object], argument: object) -> Any:
        # As one callable, since Dask would take a dataclass among the arguments apart.
        return self._client.submit(partial(_run_if_same_code, CODE_CHECKSUM, task, argument), pure=False)

    def _distribute(
        self, task: Callable[[Recording], Value | InputError], recordings: Sequence[Recording]
    ) -> Outcomes[Value]:
        with self._explaining_failures("taking the work"):
            pending = {self._submit(task, recording): recording for recording in recordings}
        completed = _dask.as_completed(list(pending), loop=self._client.loop)
        for future in with_progress(completed, "recordings", len(pending)):
            recording = pending.pop(future)
            with self._explaining_failures(f"at {recording.path}"):
                try:
                    outcome = future.result()
                except _dask.KilledWorker:
                    outcome = InputError(f"every worker that took {recording.path} died; see their logs")
            future.release()
            yield recording, outcome

    @contextmanager
    def _explaining_failures(self, when: str) -> Iterator[None]:
        """Turn any error from the cluster into a DetectorError."""
        try:
            yield
        except DetectorError:
            raise
        except CancelledError:
            raise DetectorError(f"the connection to the scheduler at {self._address} was lost") from None
        # Whatever a worker raises arrives here.
        except Exception as error:
            raise DetectorError(
                f"the cluster failed {when}: {type(error).__name__}: {one_line(error)}. "
                "The scheduler and every worker need this version of the package, with its `cluster` extra"
            ) from None


def _with_absolute_paths(settings: ProcessorSettings) -> ProcessorSettings:
    """Return the settings with their files' absolute paths, since a worker has a working directory of its own."""
    names = settings.label_names
    # A word to look for may also be the name of a folder.
    if isinstance(names, str) and not os.path.isdir(expand_path(names)):
        names = _absolute_if_file(names, BUILT_IN_NAMES)
    return replace(
        settings,
        model=_absolute_if_file(settings.model, CATALOG),
        label_names=names,
        ignore_mask=settings.ignore_mask and str(expand_path(settings.ignore_mask)),
    )


def _absolute_if_file(given: str, built_in: Container[str]) -> str:
    is_file = given not in built_in and os.path.exists(expand_path(given))
    return str(expand_path(given)) if is_file else given


# The functions from here on run on the workers.


def _run_if_same_code(client_checksum: str, task: Callable[[Any], Value], argument: object) -> Value:
    if client_checksum != CODE_CHECKSUM:
        raise DetectorError(
            f"the worker on {socket.gethostname()} has another version of the package; install this one"
        )
    return task(argument)


def _load_info(config: DetectorConfig) -> DetectorInfo:
    with _open_detector(config) as detector:
        return detector.info


def _detect(
    config: DetectorConfig, expected: DetectorIdentity, topic: str | None, recording: Recording
) -> Run | InputError:
    with _open_detector(config) as detector:
        _check_identity(detector.info.identity, expected)
        return result_or_error(partial(run_recording, detector=detector, topic=topic, show_progress=False), recording)


def _check_identity(identity: DetectorIdentity, expected: DetectorIdentity) -> None:
    """Raise DetectorError, naming the first field that differs, unless this worker's detector is the expected one."""
    expected_values = expected.to_json()
    values = identity.to_json()
    for key in values | expected_values:
        value = values.get(key)
        if value != expected_values.get(key):
            raise DetectorError(
                f"a run keeps one model, device and precision, but the worker on {socket.gethostname()} has {key} "
                f"{value!s:.80} where the first had {expected_values.get(key)!s:.80}; give --device and "
                "--precision that all workers have, and the same model"
            )


@contextmanager
def _open_detector(config: DetectorConfig) -> Iterator[FixedBackendDetector]:
    """Load the model. With several GPUs, the tasks that run at one time take one each, and then share them evenly."""
    with ExitStack() as stack:
        # Where each worker is given its GPU, as dask-cuda does it, that is the first one that it sees.
        if config.settings.device == "cuda" and "CUDA_VISIBLE_DEVICES" not in os.environ and _gpu_count() > 1:
            gpu_index = stack.enter_context(_claim_task_number()) % _gpu_count()
            config = replace(config, settings=replace(config.settings, device=f"cuda:{gpu_index}"))
        yield stack.enter_context(FixedBackendDetector(config))


@cache
def _gpu_count() -> int:
    return gather_facts("cuda:0", stages=["driver", "device"]).gpu_count


@contextmanager
def _claim_task_number() -> Iterator[int]:
    """Hold the lowest number that no other task on this machine holds. The kernel frees that of a killed task."""
    folder = socket_path("cuda:0", os.environ).parent
    for number in count():
        with (folder / f"task-{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield number
            return
