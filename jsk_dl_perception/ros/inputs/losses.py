"""Counts the frames that a camera has published and DDS has not delivered.

DDS's message-lost event is not used. Fast DDS raises none for a frame that is pushed out of the subscriber's queue, and
Cyclone DDS none for any lost frame.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import pairwise

from rclpy.utilities import get_rmw_implementation_identifier

from jsk_dl_perception.ros.inputs.take import TakenMessage
from jsk_dl_perception.ros.launch.environment import profile_variable, suitable_profile
from jsk_dl_perception.ros.messages import read_stamp

SEE_MANUAL = 'see "Large frames over DDS" in docs/nodes.md'
# What the package's profiles take in /dev/shm for each process.
_SEGMENT_BYTES = 64 << 20
_MAX_PUBLISHERS = 64
# The stamps from which a camera's period is found, and by what share of it a steady camera's may be off.
_RECENT_STAMPS = 32
_MIN_STAMPS = 10
_JITTER = 0.25
# A longer gap, in nanoseconds, is a camera that has stopped for a while.
_MAX_GAP = 2 * 10**9


class LossCounter:
    """Counts the gaps in each publisher's sequence numbers. Without those, it estimates from the frames' stamps."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        #: The frames that have been lost so far.
        self.count = 0
        #: Whether that includes frames which the camera may have left out itself.
        self.is_estimate = False
        self._explained = 0
        self._last_numbers: dict[bytes, int] = {}
        self._stamps: deque[int] = deque(maxlen=_RECENT_STAMPS)

    def restart(self) -> None:
        """Forget the earlier frames, since those that are sent while there is no subscription are not lost."""
        self._last_numbers.clear()
        self._stamps.clear()

    def update(self, message: TakenMessage) -> None:
        """Take the next frame that has arrived."""
        if message.sequence_number is None:
            self.is_estimate = True
            self.count += self._missing_stamps(read_stamp(message.data) or 0)
            return
        last = self._last_numbers.pop(message.publisher, message.sequence_number)
        self.count += max(message.sequence_number - last - 1, 0)
        self._last_numbers[message.publisher] = message.sequence_number
        if len(self._last_numbers) > _MAX_PUBLISHERS:
            del self._last_numbers[next(iter(self._last_numbers))]

    def explain_new_losses(self) -> str | None:
        """Return a warning with the remedy, if frames have been lost since the last call."""
        new = self.count - self._explained
        self._explained += new
        if not new:
            return None
        if self.is_estimate:
            cause = f"by their stamps, {new} frames are missing on {self._topic}; the camera or DDS has lost them"
        else:
            cause = f"DDS has lost {new} frames on {self._topic}"
        return f"{cause}. {_remedy()}; {SEE_MANUAL}"

    def _missing_stamps(self, stamp: int) -> int:
        """Return how many frames of a steady camera would lie between the last stamp and this one."""
        stamps = self._stamps
        if stamps and not 0 < stamp - stamps[-1] <= _MAX_GAP:
            stamps.clear()
        stamps.append(stamp)
        if len(stamps) < _MIN_STAMPS:
            return 0
        gaps = [later - earlier for earlier, later in pairwise(stamps)]
        # Not the median, since most gaps may have a lost frame in them.
        period = sorted(gaps)[len(gaps) // 4]
        # A frame that is only late makes a long gap and then a short one.
        is_steady = all(gap >= period * (1 - _JITTER) for gap in gaps)
        return round(gaps[-1] / period) - 1 if is_steady else 0


def _remedy() -> str:
    """Return what helps against lost frames with the middleware that is in use."""
    middleware = get_rmw_implementation_identifier()
    if "fastrtps" in middleware:
        with suppress(OSError):
            if (free := shutil.disk_usage("/dev/shm").free) <= _SEGMENT_BYTES:
                return f"/dev/shm has only {free >> 20} MB free; give a container --ipc=host or a larger --shm-size"
        return f"Start the camera with {profile_variable(os.environ)}={suitable_profile(os.environ)}"
    if "cyclonedds" in middleware:
        return "Raise net.core.rmem_max and Cyclone DDS's SocketReceiveBufferSize to 10 MB"
    return f"Give {middleware} larger buffers"
