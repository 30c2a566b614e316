"""Telling a bag that has started again from a frame that is merely late."""

import math
import struct

_LATEST_SECONDS = 0.5


class Rewinds:
    """Follows the stamps of one topic."""

    def __init__(self) -> None:
        self._newest = -math.inf

    def is_rewind(self, message: bytes) -> bool:
        """Whether time has gone back with this serialised message, which starts with a header."""
        if len(message) < 12:
            return False
        # CDR gives its byte order in the second of four leading bytes.
        seconds, nanoseconds = struct.unpack_from("<iI" if message[1] & 1 else ">iI", message, 4)
        stamp: float = seconds + nanoseconds * 1e-9
        rewound = stamp < self._newest - _LATEST_SECONDS
        self._newest = stamp if rewound else max(stamp, self._newest)
        return rewound
