"""The depth image that belongs to each colour image.

message_filters would hold colour frames back until their depth came, and the last pair until a later one did.
"""

import math
import threading
from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

from jsk_dl_perception.ros.inputs.subscription import Arrival
from jsk_dl_perception.ros.inputs.timeline import LATEST, Rewinds, stamp_of

# Depth that comes before its colour image waits for it. Large frames wait in smaller numbers.
_MOST_FRAMES = 30
_LEAST_FRAMES = 3
_MOST_BYTES = 64 << 20


@dataclass(eq=False)
class Claim:
    """A colour image's hold on the nearest depth so far, which lasts however long its detection takes."""

    stamp: int
    at: float
    depth: Arrival | None = None
    depth_stamp: int = 0
    #: No nearer depth can come, since one has come that is not older than the image.
    settled: bool = False

    @property
    def gap(self) -> float:
        """The seconds between the two stamps."""
        return abs(self.depth_stamp - self.stamp) * 1e-9 if self.depth else math.inf

    def offer(self, stamp: int, depth: Arrival) -> None:
        """Take this depth if it is the nearest."""
        # Without stamps, only their arrival says that two images belong together.
        if stamp == self.stamp == 0 and abs(depth.at - self.at) > LATEST * 1e-9:
            return
        if self.depth is None or (abs(stamp - self.stamp), abs(depth.at - self.at)) < (
            abs(self.depth_stamp - self.stamp),
            abs(self.depth.at - self.at),
        ):
            self.depth = depth
            self.depth_stamp = stamp
        # One that is far ahead may be the last before a rewind.
        self.settled |= 0 <= stamp - self.stamp <= LATEST


class DepthPairing:
    """`lock` guards the claims too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._recent: deque[tuple[int, Arrival]] = deque(maxlen=_MOST_FRAMES)
        self._claims: WeakSet[Claim] = WeakSet()
        self._rewinds = Rewinds()

    def add(self, depth: Arrival) -> None:
        """Take a depth image."""
        if (stamp := stamp_of(depth.data)) is None:
            return
        with self.lock:
            if self._rewinds.is_rewind(stamp):
                self._recent.clear()
            self._recent.append((stamp, depth))
            while len(self._recent) > max(_LEAST_FRAMES, _MOST_BYTES // len(depth.data)):
                self._recent.popleft()
            for claim in self._claims:
                claim.offer(stamp, depth)

    def claim(self, stamp: int, at: float) -> Claim:
        """Start looking for a colour image's depth."""
        claim = Claim(stamp, at)
        with self.lock:
            for recent in self._recent:
                claim.offer(*recent)
            self._claims.add(claim)
        return claim

    def rewind(self, stamp: int) -> None:
        """The colour images have gone back to this stamp. Depth that has done so first is kept."""
        with self.lock:
            self._claims.clear()
            if self._rewinds.is_ahead_of(stamp):
                self._recent.clear()
