"""Telling a bag that has started again from a frame that is merely late. Stamps are nanoseconds."""

import math
import struct
from dataclasses import dataclass

#: A stamp that is further than this before the newest one is a rewind.
LATEST = 500_000_000


def stamp_of(message: bytes) -> int | None:
    """The stamp of a serialised message that starts with a header."""
    if len(message) < 12:
        return None
    # CDR gives its byte order in the second of four leading bytes.
    seconds, nanoseconds = struct.unpack_from("<iI" if message[1] & 1 else ">iI", message, 4)
    return int(seconds * 10**9 + nanoseconds)


class Rewinds:
    """Follows the stamps of one source."""

    def __init__(self) -> None:
        self._newest = -math.inf

    def is_ahead_of(self, stamp: int) -> bool:
        """Whether this stamp would be a rewind."""
        return stamp < self._newest - LATEST

    def is_rewind(self, stamp: int) -> bool:
        """Whether time has gone back with this, the source's next stamp."""
        rewound = self.is_ahead_of(stamp)
        self._newest = stamp if rewound else max(stamp, self._newest)
        return rewound


@dataclass(frozen=True)
class Moment:
    """When a frame was taken. Each rewind begins an `era`, within which `seconds` run forward."""

    stamp: int
    era: object
    seconds: float
    rewound: bool


class Timeline:
    """A camera's time. While its stamps stand still, as with a driver that sets none, the steady clock's counts."""

    def __init__(self) -> None:
        self._rewinds = Rewinds()
        self._era = object()
        self._stamp: int | None = None
        self._at = self._stood = 0.0

    def place(self, message: bytes, at: float) -> Moment:
        """The moment of the next frame, which arrived at this time on the steady clock."""
        if (stamp := stamp_of(message)) is None:
            stamp = self._stamp or 0
        if rewound := self._rewinds.is_rewind(stamp):
            self._era = object()
        if stamp == self._stamp:
            self._stood += at - self._at
        self._stamp = stamp
        self._at = at
        return Moment(stamp, self._era, stamp * 1e-9 + self._stood, rewound)
