"""Recordings spread over a Dask cluster. Its machines see the recordings and the model at the same paths."""

import fcntl
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import distributed

from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.doctor.survey import gather_facts
from jsk_dl_perception.errors import DetectorError, InputError, one_line
from jsk_dl_perception.evaluation.inference.detector import Description, Setup, SteadyDetector
from jsk_dl_perception.evaluation.inference.executor import Outcomes, Result, attempt, detect_in
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.models.catalog import CATALOG
from jsk_dl_perception.models.names import BUILT_IN
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.worker.address import CODE_CHECKSUM, socket_path

_LOG = logging.getLogger(__name__)
_CONNECT_SECONDS = 10
_dask: Any = distributed


class DaskExecutor:
    """One task for each recording. Dask runs a task again if its worker dies."""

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

    def load(self, setup: Setup) -> Description:
        """Load the model on one worker. The others must come to the same."""
        self._setup = replace(setup, settings=_with_absolute_paths(setup.settings))
        with self._naming_failures("loading the model"):
            described: Description = self._submit(_describe, self._setup).result()
        self._expected = described
        return replace(described, model=setup.settings["model"])

    def detect(self, recordings: Sequence[Recording], topic: str | None) -> Outcomes[Run]:
        """Run the model on each recording."""
        return self._spread(partial(_detect, self._setup, self._expected, topic), recordings)

    def each(self, work: Callable[[Recording], Result], recordings: Sequence[Recording]) -> Outcomes[Result]:
        """Do the work."""
        return self._spread(partial(attempt, work), recordings)

    def close(self) -> None:
        """Leave. Dask drops the tasks that have not begun."""
        with suppress(Exception):
            self._client.close(timeout=1)

    def _submit(self, task: Callable[[Any], Any], argument: object) -> Any:
        # As one callable, since Dask would take a dataclass among the arguments apart.
        return self._client.submit(partial(_if_same_code, CODE_CHECKSUM, task, argument), pure=False)

    def _spread(self, task: Callable[[Recording], Any], recordings: Sequence[Recording]) -> Outcomes[Any]:
        with self._naming_failures("taking the work"):
            waiting = {self._submit(task, recording): recording for recording in recordings}
        for future in with_progress(
            _dask.as_completed(list(waiting), loop=self._client.loop), "recordings", len(waiting)
        ):
            recording = waiting.pop(future)
            with self._naming_failures(f"at {recording.path}"):
                try:
                    outcome = future.result()
                except _dask.KilledWorker:
                    outcome = InputError(f"every worker that took {recording.path} died; see their logs")
            future.release()
            yield recording, outcome

    @contextmanager
    def _naming_failures(self, when: str) -> Iterator[None]:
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


def _with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A worker has a working directory of its own."""
    files = [key for key, known in (("model", CATALOG), ("label_names", BUILT_IN)) if _is_file(settings[key], known)]
    return settings | {key: str(expand_path(settings[key])) for key in files}


def _is_file(value: object, known: dict[str, Any]) -> bool:
    return isinstance(value, str) and value not in known and os.path.exists(expand_path(value))


def _if_same_code(edition: str, task: Callable[[Any], Any], argument: object) -> Any:
    if edition != CODE_CHECKSUM:
        raise DetectorError(
            f"the worker on {socket.gethostname()} has another version of the package; install this one"
        )
    return task(argument)


def _describe(setup: Setup) -> Description:
    with _detector(setup) as detector:
        return detector.description


def _detect(setup: Setup, expected: Description, topic: str | None, recording: Recording) -> Run | InputError:
    with _detector(setup) as detector:
        for key, value in detector.description.identity.items():
            if value != expected.identity.get(key):
                raise DetectorError(
                    f"a run keeps one model, device and precision, but the worker on {socket.gethostname()} has {key} "
                    f"{value!s:.80} where the first had {expected.identity.get(key)!s:.80}; give --device and "
                    "--precision that all workers have, and the same model"
                )
        return attempt(partial(detect_in, detector=detector, topic=topic, quietly=True), recording)


@contextmanager
def _detector(setup: Setup) -> Iterator[SteadyDetector]:
    """On a machine with several GPUs, the tasks that run at one time take one each, and then share them evenly."""
    # Where each worker is given its GPU, as dask-cuda does it, that is the first one that it sees.
    if setup.settings["device"] != "cuda" or "CUDA_VISIBLE_DEVICES" in os.environ or _gpu_count() < 2:
        with SteadyDetector(setup) as detector:
            yield detector
        return
    with _place() as place:
        settings = setup.settings | {"device": f"cuda:{place % _gpu_count()}"}
        with SteadyDetector(replace(setup, settings=settings)) as detector:
            yield detector


@cache
def _gpu_count() -> int:
    return gather_facts("cuda:0", stages=["driver", "device"]).gpu_count


@contextmanager
def _place() -> Iterator[int]:
    """The lowest number that no other task on this machine holds. The kernel frees that of a killed one."""
    folder = socket_path("cuda:0", os.environ).parent
    for number in count():
        with (folder / f"task-{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield number
            return
