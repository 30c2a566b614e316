"""A detector's calls: they take turns, and each gives back its connections however it ends."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import cycle

from jsk_dl_perception.engines.base import MAX_BATCH_SIZE, DetectionParams, Job
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.worker.client.client import PendingRequest
from jsk_dl_perception.worker.client.fallback import FallbackClient
from jsk_dl_perception.worker.frame_memory import find_frame

# One batch runs while the next is handed over. Each frame in flight takes a connection and a buffer.
_MAX_SINGLE_FRAMES = 2 * MAX_BATCH_SIZE
#: In a stream, one frame is fetched and copied in while the worker runs another.
FRAMES_PER_STREAM = 2
_MAX_STREAMED_FRAMES = 4 * MAX_BATCH_SIZE
_MAX_STREAMS = _MAX_SINGLE_FRAMES // FRAMES_PER_STREAM


class Calls:
    """Runs frames on a client for any number of threads, with a limited number in flight.

    A KeyboardInterrupt can come between any two steps. So a call is named as the owner of a connection in the very
    step that takes it, and has the client release all that it owns if it ends with an exception.
    """

    def __init__(self, client: FallbackClient) -> None:
        self._client = client
        self._reset()

    def run(self, frame: Frame, params: DetectionParams, meanwhile: Callable[[], object] | None = None) -> Result:
        """Wait for a turn, and return a frame's detections. `meanwhile` is called while the worker has the frame."""
        if self._process_id != os.getpid():
            self._reset()
        owner = object()
        with next(self._turns):
            try:
                pending = self._client.submit(frame, params, owner)
                if meanwhile:
                    meanwhile()
                return self._client.collect(pending)
            except BaseException:
                self._client.release(owner)
                raise

    def run_stream(
        self, jobs: Iterable[Job], in_flight: int = FRAMES_PER_STREAM, reuses_memory: bool = False
    ) -> Generator[Result, None, None]:
        """Yield each job's result in order. Unless too many streams do so, up to `in_flight` run at once.

        With `reuses_memory`, the next job is not asked for while the worker may read the caller's own pixels.
        """
        owner = object()
        remaining = iter(jobs)
        try:
            self._streams.add(owner)
            # A stream holds its frames while it is suspended, so one that waited for another might wait for ever.
            if len(self._streams) <= _MAX_STREAMS:
                yield from self._read_ahead(remaining, owner, min(in_flight, _MAX_STREAMED_FRAMES), reuses_memory)
                return
            self._streams.discard(owner)
            for frame, params in remaining:
                yield self.run(frame, params)
        except BaseException:
            self._client.release(owner)
            raise
        finally:
            self._streams.discard(owner)

    def _reset(self) -> None:
        """Start afresh. A fork copies no thread, so none would give its turn back."""
        # Calls take the locks in rotation. An interrupt can leave a Semaphore taken, but not a lock in a `with`.
        self._turns = cycle([threading.Lock() for _ in range(_MAX_SINGLE_FRAMES)])
        self._streams: set[object] = set()
        self._process_id = os.getpid()

    def _read_ahead(self, jobs: Iterator[Job], owner: object, in_flight: int, reuses_memory: bool) -> Iterator[Result]:
        pending: deque[PendingRequest] = deque()
        try:
            while True:
                try:
                    pending.append(self._client.submit(*next(jobs), owner))
                except Exception as error:
                    # The frames before the end, or before a bad one, still get their results.
                    while pending:
                        yield self._client.collect(pending.popleft())
                    if isinstance(error, StopIteration):
                        return
                    raise
                keep = 0 if reuses_memory and find_frame(pending[-1].frame) else in_flight - 1
                while len(pending) > keep:
                    yield self._client.collect(pending.popleft())
        except (GeneratorExit, DetectorError):
            # A connection whose answer has been read can be used again, and keeps the model loaded.
            while pending:
                with suppress(DetectorError):
                    self._client.collect(pending.popleft())
            raise
        finally:
            # A traceback that someone keeps must not keep the frames' buffers.
            pending.clear()
