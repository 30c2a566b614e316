"""A GPU runs one input size with one plan. For a model whose size follows the frame's, each size is loaded apart."""

from functools import partial

from .library import Library, User
from .order import Order

_MOST = 4


class Sizes:
    """The sizes that one connection has used last."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._held: dict[Order, User] = {}

    def borrow(self, order: Order, user: User) -> None:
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
