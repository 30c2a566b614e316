"""Find a model's files: from a path, a descriptor, or a name in the catalog, which is downloaded into the cache.

The catalog has GitHub addresses as well as hub addresses, so one plain HTTP path serves both.
"""

import codecs
import fcntl
import http.client
import os
import queue
import re
import threading
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jsk_dl_perception.errors import DetectorError, InputError, did_you_mean
from jsk_dl_perception.files import checksum, expand_path, read_yaml
from jsk_dl_perception.models.descriptor import Descriptor, parse_descriptor, read_descriptor
from jsk_dl_perception.models.owlvit_files import HUB_CONFIG, HUB_WEIGHTS, find_config

CONNECT_SECONDS = 8.0
_STALL_SECONDS = 30.0
_CHUNK_BYTES = 1 << 18
_HUB = "https://huggingface.co"

#: For the formats whose network is described in a file of its own: that file's suffix, by the suffix of the weights.
CONFIG_SUFFIXES = {".weights": ".cfg", ".caffemodel": ".prototxt"}
WEIGHTS_SUFFIXES = {config: weights for weights, config in CONFIG_SUFFIXES.items()}
# What Darknet and Caffe append to the name of the weights as they train.
_SNAPSHOT_ENDING = re.compile(r"_(best|last|final|ema|(iter_)?\d+)$")
_TENSORRT = "is a TensorRT engine; use the ONNX file that it was built from"
_REFUSED_FORMATS = {".engine": _TENSORRT, ".trt": _TENSORRT}
_HEADER_BYTES = 256


@dataclass(frozen=True)
class CatalogEntry:
    """One file that can be downloaded, and any small ones that go with it."""

    name: str
    summary: str
    credit: str
    licence: str
    url: str
    sha256: str
    #: As in a descriptor file that lies in the cache folder.
    descriptor: Mapping[str, object]
    #: The sha256 of each file that lies beside it, at its address and in the cache, by name.
    companions: Mapping[str, str] = field(default_factory=dict)

    @property
    def download_url(self) -> str:
        """The address, on the mirror in HF_ENDPOINT if there is one and the file is on Hugging Face's hub."""
        mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
        if mirror and self.url.startswith(f"{_HUB}/"):
            return mirror + self.url.removeprefix(_HUB)
        return self.url

    @property
    def path(self) -> Path:
        """The file's place in the cache, whether or not it is there yet."""
        return Path(self.describe().weights)

    def companion_entries(self) -> list["CatalogEntry"]:
        """Return an entry for each of the companions."""
        folder_url = self.url.rpartition("/")[0]
        return [
            replace(
                self,
                name=f"{name} of {self.name}",
                url=f"{folder_url}/{name}",
                sha256=sha256,
                descriptor={"weights": str(self.path.with_name(name))},
                companions={},
            )
            for name, sha256 in self.companions.items()
        ]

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
    for companion in entry.companion_entries():
        fetch(companion)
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
    # A ValueError is for a mirror that is no address.
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DetectorError(
            f"cannot download {entry.name} from {entry.download_url}: {getattr(error, 'reason', error)}. "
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
    url = entry.download_url
    partial = entry.path.with_name(f".{entry.path.name}.part")
    try:
        with _connect(url) as response, partial.open("wb") as file, Progress(*columns, console=console) as bar:
            task = bar.add_task("", total=response.length)
            while chunk := response.read(_CHUNK_BYTES):
                bar.advance(task, file.write(chunk))
            if response.length:
                raise ConnectionError(f"the connection closed {response.length} bytes before the end")
        sha256 = checksum(partial)
        if sha256 != entry.sha256:
            raise DetectorError(f"{url} has sha256 {sha256}, but {entry.name} has {entry.sha256}; it was not kept")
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


def resolve_model(model: str) -> Descriptor:
    """Return the descriptor for a catalog name or a path, and download a catalog model if need be.

    Raises InputError if a file is missing or is plainly no model, and DetectorError if the download fails.
    """
    if model in CATALOG:
        fetch(CATALOG[model])
        return CATALOG[model].describe()
    path = expand_path(model)
    if not os.path.exists(path) and not path.suffix:
        raise InputError(
            f"model {model!r} is neither a file nor in the catalog{did_you_mean(model, CATALOG)}: {', '.join(CATALOG)}"
        )
    descriptor = _descriptor_for(path)
    weights = Path(descriptor.weights)
    check_file(weights)
    if weights.suffix.lower() in CONFIG_SUFFIXES and descriptor.config is None:
        descriptor = replace(descriptor, config=str(_find_config(weights)))
    if descriptor.config is None and (config := find_config(weights)):
        descriptor = replace(descriptor, config=str(config))
    if descriptor.config:
        check_file(Path(descriptor.config))
    return descriptor


def _descriptor_for(path: Path) -> Descriptor:
    """Return the descriptor for the path of a descriptor, a config, weights, or a folder from the hub."""
    folder = path.parent if path.name == HUB_CONFIG else path
    for name in HUB_WEIGHTS:
        if os.path.isfile(folder / name):
            return Descriptor(str(folder / name))
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return read_descriptor(path)
    if suffix in WEIGHTS_SUFFIXES:
        return Descriptor(str(path.with_suffix(WEIGHTS_SUFFIXES[suffix])), config=str(path))
    return Descriptor(str(path))


def _find_config(weights: Path) -> Path:
    """Return the config that lies beside the weights, or raise InputError."""
    suffix = CONFIG_SUFFIXES[weights.suffix.lower()]
    stems = [weights.stem, _SNAPSHOT_ENDING.sub("", weights.stem)]
    if suffix == ".prototxt":
        stems.append("deploy")
    for stem in stems:
        config = weights.with_name(stem + suffix)
        if config.is_file():
            return config
    raise InputError(
        f"{weights} needs {weights.stem}{suffix} beside it, or a descriptor whose `config` names that file"
    )


def check_file(path: Path) -> None:
    """Raise InputError for the files that people take for a model, before a worker is started for them."""
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            header = file.read(_HEADER_BYTES) or b""
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}; check its path") from None
    if path.suffix.lower() in _REFUSED_FORMATS:
        raise InputError(f"{path} {_REFUSED_FORMATS[path.suffix.lower()]}")
    if not header:
        raise InputError(f"{path} is empty; download it again")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if header.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{path} is a web page, not the model; download the raw file again")


def _open_without_waiting(path: str, flags: int) -> int:
    # Without the flag, opening a pipe would wait for its writer.
    return os.open(path, flags | os.O_NONBLOCK)
