"""Writing files: never over an input, never mixed with another process's, and whole or with an error.

Every output of every command is opened here. Each failure is an InputError that names the file and the cause.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.signals import defer_stop

#: How the names of temporary files start. They are short, since the output's own name may be as long as a name can be.
TEMPORARY_PREFIX = ".jsk_dl-"
_LOCK_RETRY_SECONDS = 0.05
_FileIdentity = tuple[int, int] | str
_protected_inputs: set[_FileIdentity] = set()


def file_identity(path: Path) -> _FileIdentity:
    """Return a value that is the same for all names of a file, also of one that does not exist yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def protect_inputs(inputs: Iterable[Path]) -> None:
    """Have every function of this module refuse to write to these files, in place of those that were given before."""
    _protected_inputs.clear()
    _protected_inputs.update(file_identity(path) for path in inputs if not is_stream(path))


def refuse_input(path: Path) -> None:
    """Raise InputError if the file is one of the protected inputs."""
    if file_identity(path) in _protected_inputs:
        raise InputError(f"{path} is an input and would be overwritten; write the output elsewhere")


def refuse_existing(path: Path) -> None:
    """Raise InputError if the path exists. It is for bags and models, which may be impossible to make again."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists; remove it or choose another name, since a model or a bag is never replaced")


def is_stream(path: Path) -> bool:
    """Return whether the path is a pipe or a device, which holds nothing and cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextmanager
def naming_write_errors(name: Path | str) -> Iterator[None]:
    """Turn an OSError in the block into an InputError that names the file. A reader that has left is no such error."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from None


class StagedFile:
    """A file that is written under a temporary name of its own, and gets its real name from `commit`.

    Until then an earlier file of that name is untouched. `close` removes what has not been committed.
    """

    def __init__(self, path: Path) -> None:
        refuse_input(path)
        self._path = path
        # A link stays, and the file that it leads to is replaced.
        self._target = Path(os.path.realpath(path))
        self._temporary = self._target.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())
        with naming_write_errors(path):
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self.file: BinaryIO = self._temporary.open("x+b")

    def commit(self, replace: bool = True) -> None:
        """Give the file its name. Without `replace`, raises InputError if that is taken."""
        with naming_write_errors(self._path):
            self.file.flush()
            # A network file system reports a full disk only when a descriptor is closed.
            os.close(os.dup(self.file.fileno()))
            if not replace:
                move_to_new_name(self._temporary, self._path)
                return
            with suppress(OSError):
                shutil.copymode(self._target, self._temporary)
            try:
                self._temporary.replace(self._target)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                # It is a single file that is mounted into a container.
                shutil.copyfile(self._temporary, self._target)

    def close(self) -> None:
        """Close the file, and remove it unless it has been committed."""
        with suppress(OSError):
            self._temporary.unlink()
        with suppress(OSError):
            self.file.close()


def move_to_new_name(written: Path, path: Path) -> None:
    """Rename a file or a folder. Raises InputError if the name is taken, even by a process that came a moment ago."""
    refuse_existing(path)
    # Renaming alone would replace a file. Of two processes, only one can create this placeholder.
    if written.is_dir():
        path.mkdir()
    else:
        path.touch(exist_ok=False)
    written.rename(path)


def can_be_staged(path: Path) -> bool:
    """Return whether an output can be replaced by renaming. Any other must be written in place."""
    folder = os.path.realpath(path.parent)
    # Such as /dev/stdout, which stands for a file that the shell has open.
    is_descriptor = folder == "/dev" or folder.startswith("/proc/")
    is_in_read_only_folder = os.path.exists(path) and not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)
    return not (is_stream(path) or is_descriptor or is_in_read_only_folder)


@contextmanager
def atomic_file(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing, which gets its name only if the block ends without an error."""
    if not can_be_staged(path):
        with naming_write_errors(path), open(open_in_place(path), "wb") as file:
            yield file
        return
    with closing(StagedFile(path)) as staged, naming_write_errors(path):
        yield staged.file
        staged.commit(replace)


def write_atomically(path: Path, data: bytes, replace: bool = True) -> None:
    """Write a file atomically, and finish even if a stop is requested meanwhile."""
    with defer_stop(), atomic_file(path, replace) as file:
        file.write(data)


def open_in_place(path: Path, truncate: bool = True) -> int:
    """Return the descriptor of an output that must be readable while it grows. No other command can then open it."""
    refuse_input(path)
    with naming_write_errors(path), ExitStack() as on_failure:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        on_failure.callback(os.close, descriptor)
        if is_stream(path):
            # A device that takes nothing says so now, and not to a library that ignores errors.
            os.write(descriptor, b"")
        else:
            _lock(descriptor, f"another command is writing to {path}")
            if truncate:
                os.ftruncate(descriptor, 0)
        on_failure.pop_all()
    return descriptor


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of the data, which `os.write` need not do."""
    while data:
        written = os.write(descriptor, data)
        data = data[written:]


def append_line(path: Path, line: str) -> None:
    """Add a whole line or nothing to a file that only this process writes. A last line without an end gets one."""
    refuse_input(path)
    with defer_stop(), naming_write_errors(path), path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        is_ended = not size or os.pread(file.fileno(), 1, size - 1) == b"\n"
        try:
            write_all(file.fileno(), (f"{line}\n" if is_ended else f"\n{line}\n").encode())
        except OSError:
            file.truncate(size)
            raise


def _lock(descriptor: int, refusal: str, wait_seconds: float = 0) -> None:
    """Keep other commands from an open file or folder until it is closed. Raises InputError if one has it."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise InputError(refusal) from None
            time.sleep(_LOCK_RETRY_SECONDS)
        except OSError:
            # Some network file systems have no locks, which is no reason not to write.
            return


@contextmanager
def locked_folder(path: Path, refusal: str, wait_seconds: float = 0) -> Iterator[int]:
    """Create a folder, and yield a descriptor that keeps other commands out while any process has it open.

    Raises InputError with the text `refusal` if another still has it after `wait_seconds`. A new folder that stays
    empty is removed.
    """
    is_new = not os.path.exists(path)
    with naming_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        _lock(descriptor, refusal, wait_seconds)
        if is_new:
            stack.callback(_remove_if_empty, path)
        yield descriptor


def remove_leftovers(folder: Path, *patterns: str) -> None:
    """Remove the temporary files that a kill has left, and those that match. No other process may be writing there."""
    for pattern in (f"{TEMPORARY_PREFIX}*", *patterns):
        for leftover in folder.glob(pattern):
            with suppress(OSError):
                leftover.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def descriptor_path(descriptor: int) -> Path:
    """Return a short ASCII path of an open file or folder, for a library that cannot take every name."""
    return Path(f"/proc/self/fd/{descriptor}")
