"""Which subjects have brought the worker down so often that they are kept from it for a while."""

import math
from dataclasses import dataclass

STRIKES = 3
FORGET_SECONDS = 600.0
_FIRST_WAIT_SECONDS = 15.0
_LONGEST_WAIT_SECONDS = 3600.0

# For each subject: until when, on the monotonic clock, and why.
Bars = dict[str, tuple[float, str]]


def back_off(failures: int) -> float:
    """The seconds to wait after this many failures in a row."""
    return float(min(_FIRST_WAIT_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_WAIT_SECONDS))


@dataclass
class _Tally:
    strikes: int = 0
    until: float = -math.inf
    reason: str = ""


class Faults:
    """A subject is barred at its third strike, and for twice as long at each one after that."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}

    def record(self, subject: str, reason: str, now: float, *, at_once: bool = False) -> None:
        """Count a fault. `at_once` is for one that takes too long to be worth seeing three times."""
        self._tallies = {name: tally for name, tally in self._tallies.items() if now < tally.until + FORGET_SECONDS}
        tally = self._tallies.setdefault(subject, _Tally())
        tally.strikes = max(tally.strikes + 1, STRIKES * at_once)
        tally.until = now + (back_off(tally.strikes - STRIKES + 1) if tally.strikes >= STRIKES else 0)
        tally.reason = reason if at_once else f"{tally.strikes} faults, and in the last {reason}"

    def bars(self, now: float) -> Bars:
        """The subjects that are barred now."""
        return {name: (tally.until, tally.reason) for name, tally in self._tallies.items() if now < tally.until}
