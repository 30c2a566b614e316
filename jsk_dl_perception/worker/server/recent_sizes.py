"""The sizes at which a connection keeps a model loaded."""

from functools import partial

from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.server.model_cache import Listener, ModelCache

_MAX_RECENT_SIZES = 4


class RecentSizes:
    """Keeps a model loaded at the sizes that one connection has used last.

    A GPU's plan is for one input size. So a model whose size follows the frame's is loaded anew for each size.
    """

    def __init__(self, models: ModelCache) -> None:
        self._models = models
        # The oldest comes first.
        self._listeners: dict[LoadRequest, Listener] = {}

    def acquire(self, request: LoadRequest, listener: Listener) -> None:
        """Acquire the model at one size, as `ModelCache.acquire` does, and release the oldest if there are too many."""
        previous = self._listeners.pop(request, None)
        # A new object each time, so that releasing the previous use cannot end this one.
        self._listeners[request] = partial(listener)
        self._models.acquire(request, self._listeners[request])
        if previous:
            self._models.release(request, previous)
        self.keep_latest(_MAX_RECENT_SIZES)

    def keep_latest(self, count: int) -> None:
        """Release all but this many sizes."""
        while len(self._listeners) > count:
            oldest = next(iter(self._listeners))
            self._models.release(oldest, self._listeners.pop(oldest))
