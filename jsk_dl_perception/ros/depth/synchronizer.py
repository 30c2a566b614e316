"""Finding the depth image that belongs to each colour image. Stamps are in nanoseconds.

message_filters would hold colour frames back until their depth came, and the last pair until a later one did.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

from jsk_dl_perception.ros.cdr import RawMessage, read_stamp
from jsk_dl_perception.ros.inputs.timeline import MAX_LATENESS, RewindDetector

# Depth that comes before its colour image waits for it. Large frames wait in smaller numbers.
_MAX_WAITING_FRAMES = 30
_MIN_WAITING_FRAMES = 3
_MAX_WAITING_BYTES = 64 << 20


class StampedDepth(NamedTuple):
    """A depth image that has not been decoded, and its stamp."""

    stamp: int
    message: RawMessage


@dataclass(eq=False)
class DepthMatch:
    """The depth image nearest to one colour image so far. It is kept however long that image's detection takes."""

    #: The colour image's stamp, and when it arrived on the steady clock.
    stamp: int
    received_at: float
    nearest: StampedDepth | None = None
    #: No nearer depth can come, since one has come that is not older than the image.
    is_final: bool = False

    def offer(self, depth: StampedDepth) -> None:
        """Take this depth image if it is the nearest."""
        stamp_gap, arrival_gap = self._gaps(depth)
        # Without stamps, only their arrival says that two images belong together.
        if depth.stamp == self.stamp == 0 and arrival_gap > MAX_LATENESS * 1e-9:
            return
        if self.nearest is None or (stamp_gap, arrival_gap) < self._gaps(self.nearest):
            self.nearest = depth
        # One that is far ahead may be the last before a rewind.
        if 0 <= depth.stamp - self.stamp <= MAX_LATENESS:
            self.is_final = True

    def _gaps(self, depth: StampedDepth) -> tuple[int, float]:
        return abs(depth.stamp - self.stamp), abs(depth.message.received_at - self.received_at)


class DepthSynchronizer:
    """Offers each depth image to the colour images that are in progress, and keeps recent ones for those to come."""

    def __init__(self) -> None:
        # It guards the matches too.
        self._lock = threading.Lock()
        self._recent: deque[StampedDepth] = deque(maxlen=_MAX_WAITING_FRAMES)
        # A match leaves this set when its frame is finished or dropped.
        self._matches: WeakSet[DepthMatch] = WeakSet()
        self._rewinds = RewindDetector()

    def add_depth(self, message: RawMessage) -> None:
        """Take a depth image."""
        stamp = read_stamp(message.data)
        if stamp is None:
            return
        depth = StampedDepth(stamp, message)
        with self._lock:
            if self._rewinds.update(stamp):
                self._recent.clear()
            self._recent.append(depth)
            while len(self._recent) > max(_MIN_WAITING_FRAMES, _MAX_WAITING_BYTES // len(message.data)):
                self._recent.popleft()
            for match in self._matches:
                match.offer(depth)

    def start_matching(self, stamp: int, received_at: float) -> DepthMatch:
        """Return a colour image's match, which improves as depth images come."""
        match = DepthMatch(stamp, received_at)
        with self._lock:
            for depth in self._recent:
                match.offer(depth)
            self._matches.add(match)
        return match

    def read(self, match: DepthMatch) -> tuple[StampedDepth | None, bool]:
        """Return a match's `nearest` and `is_final` as of one moment. Any thread may call it."""
        with self._lock:
            return match.nearest, match.is_final

    def rewind(self, stamp: int) -> None:
        """Forget what came before the colour images went back to this stamp. Depth that went back first is kept."""
        with self._lock:
            self._matches.clear()
            if self._rewinds.would_rewind(stamp):
                self._recent.clear()
