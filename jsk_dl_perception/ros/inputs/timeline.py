"""The time of a camera's frames. Stamps are in nanoseconds."""

from dataclasses import dataclass

from jsk_dl_perception.ros.messages import RawMessage, read_stamp
from jsk_dl_perception.stamps import RewindDetector


@dataclass(frozen=True)
class FrameTime:
    """When a frame was taken."""

    stamp: int
    #: The time for the tracker. It runs forward within a sequence, and each rewind begins a new sequence.
    seconds: float
    sequence: object
    rewound: bool


class Timeline:
    """A camera's time. While its stamps stand still, as with a driver that sets none, the steady clock counts."""

    def __init__(self) -> None:
        self._rewinds = RewindDetector()
        # Not a number, since the tracker outlives a timeline and must not take a new one's sequence for the old one's.
        self._sequence = object()
        self._last_stamp: int | None = None
        self._last_received_at = 0.0
        self._stalled_seconds = 0.0

    def update(self, message: RawMessage) -> FrameTime:
        """Take the camera's next frame, and return its time."""
        stamp = read_stamp(message.data)
        if stamp is None:
            stamp = self._last_stamp or 0
        rewound = self._rewinds.update(stamp)
        if rewound:
            self._sequence = object()
        if stamp == self._last_stamp:
            self._stalled_seconds += message.received_at - self._last_received_at
        self._last_stamp = stamp
        self._last_received_at = message.received_at
        return FrameTime(stamp, seconds=stamp * 1e-9 + self._stalled_seconds, sequence=self._sequence, rewound=rewound)
