"""A GPU runs one input size with one plan. For a model whose size follows the frame's, each size is loaded apart."""

import ctypes
import gc
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from jsk_dl_perception.doctor.guard import Watched
from jsk_dl_perception.doctor.startup import Gate, open_gate
from jsk_dl_perception.doctor.survey import MODEL_SECONDS, TRIAL_SECONDS
from jsk_dl_perception.engines.base import Engine
from jsk_dl_perception.errors import BackendError, DetectorError
from jsk_dl_perception.models.cropping import cropped, following_aspect
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.worker.faults import Bars
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.watchdog import Activity, clipped

# The worker's models: each loaded once, on a thread of its own, and freed with its last user.


@dataclass(frozen=True)
class Ready:
    """A model that has run a frame. `subject` is what its faults are counted under."""

    engine: Engine
    runner: Watched
    loaded: ModelInfo
    subject: str


Outcome = Ready | DetectorError
# Text says how far a load has come.
User = Callable[[Outcome | str], None]


@dataclass
class _CacheEntry:
    users: list[User] = field(default_factory=list)
    ready: Ready | None = None


class ModelCache:
    """All methods belong to the serving thread, which calls `deliver` when `wake` can be read."""

    def __init__(self, device: str, activity: Activity, bars: Bars) -> None:
        self.wake, self._waker = os.pipe()
        self._device = device
        self._activity = activity
        self._bars = bars
        self._gate: Gate | None = None
        self._shelves: dict[LoadRequest, _CacheEntry] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[tuple[LoadRequest, Outcome | str]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="loader", daemon=True).start()

    def borrow(self, order: LoadRequest, user: User) -> None:
        """Call `user` with the model or with the error, now or from `deliver`."""
        if order not in self._shelves:
            self._shelves[order] = _CacheEntry()
            self._jobs.put(partial(self._load, order))
        shelf = self._shelves[order]
        shelf.users.append(user)
        if shelf.ready:
            user(shelf.ready)

    def give_back(self, order: LoadRequest, user: User) -> None:
        """End a use of a model, or the wait for it."""
        shelf = self._shelves.get(order)
        if shelf and user in shelf.users:
            shelf.users.remove(user)
            self._free_if_unused(order)

    def deliver(self) -> None:
        """Tell a model's users the next news of its load."""
        os.read(self.wake, 1)
        order, outcome = self._news.get()
        users = list(self._shelves[order].users)
        if isinstance(outcome, Ready):
            self._shelves[order].ready = outcome
        elif isinstance(outcome, DetectorError):
            del self._shelves[order]
        for user in users:
            user(outcome)
        del outcome
        self._free_if_unused(order)

    def _free_if_unused(self, order: LoadRequest) -> None:
        shelf = self._shelves.get(order)
        if shelf and shelf.ready and not shelf.users:
            del self._shelves[order]
            # The last reference goes on the loading thread, which owns the cuDNN handle behind the model's plans.
            held = [shelf.ready]
            shelf.ready = None
            self._jobs.put(partial(self._free, held))

    def _work(self) -> None:
        while True:
            self._activity.rest()
            self._jobs.get()()

    def _free(self, held: list[Ready]) -> None:
        self._activity.begin(None, TRIAL_SECONDS)
        held.clear()
        gc.collect()
        if self._gate:
            self._gate.engine.tidy()
        # glibc would keep what a load has freed, scattered among what it has not.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def _load(self, order: LoadRequest) -> None:
        outcome: Outcome
        try:
            outcome = self._prepare(order)
        except DetectorError as error:
            # Its traceback would keep a half-built model's memory.
            outcome = error.with_traceback(None)
            error.__context__ = None
        except Exception as error:
            outcome = DetectorError(f"{order.descriptor.weights} could not be loaded: {type(error).__name__}: {error}")
        self._tell(order, outcome)
        self._free([])

    def _tell(self, order: LoadRequest, news: Outcome | str) -> None:
        self._news.put((order, news))
        os.write(self._waker, b".")

    def _begin(self, subject: str, seconds: float, stack: bool = True) -> None:
        until, reason = self._bars.get(subject, (0.0, ""))
        if time.monotonic() < until:
            raise BackendError(reason, stack=stack)
        self._activity.begin(subject, seconds)

    def _prepare(self, order: LoadRequest) -> Ready:
        self._tell(order, f"starting and checking {self._device}")
        gate = self._gate = self._gate or open_gate(self._device, self._begin)
        subject = clipped(f"running {order.descriptor.weights} on {gate.open(order.options)}")
        self._begin(subject, MODEL_SECONDS, stack=False)
        # Before, so that no pipe is opened; and after, since the file may be replaced while it is read.
        order.check_unchanged()
        self._tell(order, "reading the model")
        model = import_model(order.descriptor)
        order.check_unchanged()
        model = cropped(model, order.crop) if order.crop else model
        canvas = following_aspect(model) if order.match_aspect and not order.crop else model.canvas
        self._tell(order, "preparing the model" if self._device == "cpu" else "compiling and testing its kernels")
        runner = gate.prepare(model, order.options)
        backend = replace(runner.backend, only_size=canvas.size) if canvas.step else runner.backend
        facts = canvas, model.class_count, model.nms_thresh, model.names, model.box_limit
        assert model.provenance
        origin = model.provenance.head, model.provenance.caution
        return Ready(gate.engine, runner, ModelInfo(backend, *facts, *origin, model.extras), subject)


_MOST = 4


class Sizes:
    """The sizes that one connection has used last."""

    def __init__(self, library: ModelCache) -> None:
        self._library = library
        self._held: dict[LoadRequest, User] = {}

    def borrow(self, order: LoadRequest, user: User) -> None:
        """Call `user` with the model or with the error, now or once it is loaded."""
        before = self._held.pop(order, None)
        # A new object each time, so that giving back the last use cannot end this one.
        self._held[order] = partial(user)
        self._library.borrow(order, self._held[order])
        if before:
            self._library.give_back(order, before)
        self.keep(_MOST)

    def keep(self, count: int) -> None:
        """Give back all but the latest few."""
        while len(self._held) > count:
            oldest = next(iter(self._held))
            self._library.give_back(oldest, self._held.pop(oldest))
