"""Telling a bag that has started again from a message that is merely late. Stamps are in nanoseconds."""

import math

#: A stamp that is further than this before the newest one is a rewind.
MAX_LATENESS = 500_000_000


class RewindDetector:
    """Follows the stamps of one source, and notices when its time goes back."""

    def __init__(self) -> None:
        self._newest = -math.inf

    def would_rewind(self, stamp: int) -> bool:
        """Return whether this stamp would be a rewind."""
        return stamp < self._newest - MAX_LATENESS

    def update(self, stamp: int) -> bool:
        """Take the source's next stamp, and return whether it is a rewind."""
        rewound = self.would_rewind(stamp)
        self._newest = stamp if rewound else max(stamp, self._newest)
        return rewound
