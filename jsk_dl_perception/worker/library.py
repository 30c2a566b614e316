"""The worker's models: each loaded once, on a thread of its own, and freed with its last user."""

import os
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..capability.startup import Gate
from ..engines.base import Engine, Query, Runner
from ..errors import DetectorError
from ..images.encodings import Frame
from ..models.importers import import_model
from .order import Loaded, Order, stamp_of


@dataclass(frozen=True)
class Ready:
    """A model that has run a frame."""

    engine: Engine
    runner: Runner
    loaded: Loaded


Outcome = Ready | DetectorError
User = Callable[[Outcome], None]


@dataclass
class _Shelf:
    users: list[User] = field(default_factory=list)
    ready: Ready | None = None


class Library:
    """All methods belong to the serving thread, which calls `deliver` when `wake` can be read."""

    def __init__(self, device: str) -> None:
        self.wake, self._waker = os.pipe()
        self._gate = Gate(device)
        self._shelves: dict[Order, _Shelf] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[Order, Outcome]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="loader", daemon=True).start()

    def borrow(self, order: Order, user: User) -> None:
        """Call `user` with the model or with the error, now or from `deliver`."""
        if order not in self._shelves:
            self._shelves[order] = _Shelf()
            self._jobs.put(partial(self._load, order))
        shelf = self._shelves[order]
        shelf.users.append(user)
        if shelf.ready:
            user(shelf.ready)

    def give_back(self, order: Order, user: User) -> None:
        """End a use of a model, or the wait for it."""
        shelf = self._shelves.get(order)
        if shelf and user in shelf.users:
            shelf.users.remove(user)
            self._free_if_unused(order)

    def deliver(self) -> None:
        """Tell the users of the next model that has finished loading."""
        os.read(self.wake, 1)
        order, outcome = self._finished.get()
        users = list(self._shelves[order].users)
        if isinstance(outcome, Ready):
            self._shelves[order].ready = outcome
        else:
            del self._shelves[order]
        for user in users:
            user(outcome)
        del outcome
        self._free_if_unused(order)

    def _free_if_unused(self, order: Order) -> None:
        shelf = self._shelves.get(order)
        if shelf and shelf.ready and not shelf.users:
            del self._shelves[order]
            # The last reference goes on the loading thread, which owns the cuDNN handle behind the model's plans.
            held, shelf.ready = [shelf.ready], None
            self._jobs.put(held.clear)

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _load(self, order: Order) -> None:
        try:
            self._finished.put((order, self._prepare(order)))
        except DetectorError as error:
            self._finished.put((order, error))
        except Exception as error:
            text = f"{order.descriptor.weights} could not be loaded: {type(error).__name__}: {error}"
            self._finished.put((order, DetectorError(text)))
        os.write(self._waker, b".")

    def _prepare(self, order: Order) -> Ready:
        engine, weights = self._gate.engine(order.options), order.descriptor.weights
        model = import_model(order.descriptor)
        if stamp_of(order.descriptor) != order.stamp:
            raise DetectorError(f"{weights} has changed since the detector opened it; start the detector again")
        with self._gate.blaming_gpu(f"{weights} failed on the GPU"):
            runner = engine.prepare(model, order.options)
            # The first run allocates and tunes, which the first real frame should not wait for.
            runner.run(Frame(np.full((480, 640, 3), 127, np.uint8), "bgr8"), Query(0.5, model.nms_thresh, 1))
        facts = model.canvas, model.class_count, model.nms_thresh, model.names, model.box_limit
        return Ready(engine, runner, Loaded(runner.backend, *facts))
