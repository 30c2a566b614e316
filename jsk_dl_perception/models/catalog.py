"""The catalog of models that can be asked for by name, and their checksummed, atomic download into the cache.

The catalog has GitHub addresses as well as hub addresses, so one plain HTTP path serves both.
"""

import fcntl
import http.client
import os
import queue
import threading
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.files import checksum, expand_path, read_yaml
from jsk_dl_perception.models.descriptor import Descriptor, parse_descriptor

CONNECT_SECONDS = 8.0
_STALL_SECONDS = 30.0
_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class CatalogEntry:
    """One file that can be downloaded."""

    name: str
    summary: str
    credit: str
    licence: str
    url: str
    sha256: str
    #: As in a descriptor file that lies in the cache folder.
    descriptor: Mapping[str, object]

    @property
    def path(self) -> Path:
        """The file's place in the cache, whether or not it is there yet."""
        return Path(self.describe().weights)

    def describe(self) -> Descriptor:
        """Return the descriptor of the cached file."""
        return parse_descriptor(self.descriptor, cache_folder())


CATALOG = {
    name: CatalogEntry(name, **entry) for name, entry in read_yaml(Path(__file__).with_name("catalog.yaml")).items()
}


def cache_folder() -> Path:
    """Return the folder in which downloaded models are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jsk_dl_perception")
    return expand_path(os.environ.get("JSK_DL_CACHE_DIR") or default) / "models"


def fetch(entry: CatalogEntry) -> Path:
    """Return the entry's file, which is downloaded unless the cache holds it intact. Raises DetectorError."""
    path = entry.path
    try:
        if _is_cached(entry):
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        # Nodes that start together download once: the others wait here, then find the file.
        with path.with_name(f".{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_cached(entry):
                _download(entry)
    except (OSError, http.client.HTTPException) as error:
        raise DetectorError(
            f"cannot download {entry.name} from {entry.url}: {getattr(error, 'reason', error)}. "
            f"Fetch it on another machine and copy it to {path}"
        ) from None
    return path


def _is_cached(entry: CatalogEntry) -> bool:
    return entry.path.is_file() and checksum(entry.path) == entry.sha256


def _download(entry: CatalogEntry) -> None:
    """Download the entry's file with a progress bar, and put it in place only if its checksum is right."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    console.print(f"Downloading {entry.name} ({entry.credit}; licence {entry.licence})", markup=False)
    columns = (entry.name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    partial = entry.path.with_name(f".{entry.path.name}.part")
    try:
        with _connect(entry.url) as response, partial.open("wb") as file, Progress(*columns, console=console) as bar:
            task = bar.add_task("", total=response.length)
            while chunk := response.read(_CHUNK_BYTES):
                bar.advance(task, file.write(chunk))
            if response.length:
                raise ConnectionError(f"the connection closed {response.length} bytes before the end")
        sha256 = checksum(partial)
        if sha256 != entry.sha256:
            raise DetectorError(
                f"{entry.url} has sha256 {sha256}, but {entry.name} has {entry.sha256}; it was not kept"
            )
        partial.replace(entry.path)
    finally:
        partial.unlink(missing_ok=True)


def _connect(url: str) -> http.client.HTTPResponse:
    """Open an address, or raise TimeoutError after CONNECT_SECONDS."""
    # A socket's timeout covers neither the name lookup nor the sum over a host's addresses; a thread does.
    outcome: queue.SimpleQueue[http.client.HTTPResponse | Exception] = queue.SimpleQueue()

    def connect() -> None:
        try:
            outcome.put(urllib.request.urlopen(url, timeout=_STALL_SECONDS))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        response = outcome.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {CONNECT_SECONDS:g} s") from None
    if isinstance(response, Exception):
        raise response
    return response
