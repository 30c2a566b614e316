"""The errors that the package raises, and helpers for their messages."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_LONGEST_QUOTE = 500


class DetectorError(Exception):
    """Detection failed. The message names the cause."""


class InputError(DetectorError, ValueError):
    """A setting, a model file or a frame cannot be used as it is."""


class BackendError(DetectorError):
    """One back end cannot run this model, though a lower one may."""

    def __init__(self, text: str, *, caused_by_machine: bool = False, permanent: bool = False) -> None:
        super().__init__(text)
        #: Whether the machine's driver or libraries are at fault, and not the model.
        self.caused_by_machine = caused_by_machine
        #: Whether trying again is pointless.
        self.permanent = permanent


class GpuUnavailableError(BackendError):
    """No back end on the GPU can run this model, though the CPU may."""


def exit_status(error: Exception | None) -> int:
    """Return the status with which a command or a node ends after a failure."""
    return 2 if isinstance(error, InputError) else 1


def one_line(error: BaseException) -> str:
    """Return a library's error, short enough to quote and without a full stop, since the sentence around it goes on."""
    words = str(error).replace("====", "").split()
    return " ".join(words)[:_LONGEST_QUOTE].rstrip(".") or type(error).__name__


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """Return the end of a message about a mistyped word: a suggestion, or nothing."""
    matches = get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


def require_extra(extra: str, *modules: str) -> None:
    """Raise DetectorError unless the modules of an extra are installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise DetectorError(
            f"this needs the `{extra}` extra, but {missing[0]} is not installed. "
            f"In the package's folder, run: {sys.executable} -m pip install '.[{extra}]'"
        )
