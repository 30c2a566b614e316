"""A bag: one file or several, of any kind and compression."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import zstandard

from jsk_dl_perception.datasets.bags import mcap_file, ros1_file, sqlite_file
from jsk_dl_perception.datasets.bags.storage import ZSTD_MAGIC, Loss, Record, Storage, Topic, inflate
from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_yaml
from jsk_dl_perception.images.files import natural_sort_key

METADATA = "metadata.yaml"
_SUFFIX = re.compile(r"\.(bag(\.active)?|(db3|mcap)(\.zstd)?)$", re.IGNORECASE)
_OPENERS: dict[bytes, Callable[[Path, Loss], Storage]] = {
    mcap_file.MAGIC: mcap_file.McapFile,
    ros1_file.MAGIC: ros1_file.open_ros1,
    sqlite_file.MAGIC: sqlite_file.SqliteFile,
}


def is_bag_file(path: Path) -> bool:
    """Whether it is named as a bag's file."""
    return bool(_SUFFIX.search(path.name))


def stem(path: Path) -> str:
    """A bag's name without its suffixes."""
    return _SUFFIX.sub("", path.name)


def files_of(path: Path) -> list[Path]:
    """A bag's files in order. A folder's include those that its metadata lists, whether they are there or not."""
    if not path.is_dir():
        return [path]
    listed = []
    # All that is needed is in the files themselves, so the metadata may be absent or broken.
    with suppress(InputError, KeyError, TypeError):
        names = read_yaml(path / METADATA)["rosbag2_bagfile_information"]["relative_file_paths"]
        listed = [file for name in names if is_bag_file(file := path / Path(name).name)]
    present = sorted(file for file in path.iterdir() if is_bag_file(file) and not file.name.startswith("."))
    # `ros2 bag play` leaves a decompressed copy beside each compressed file.
    chosen: dict[str, Path] = {}
    for file in (*filter(Path.exists, listed), *present, *listed):
        chosen.setdefault(stem(file), file)
    return sorted(chosen.values(), key=natural_sort_key)


class Bag:
    """`losses` grows as parts of the bag turn out to be missing or damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.losses = list[str]()
        self.counts: dict[Topic, int] = {}
        self._storages: list[Storage] = []
        with ExitStack() as self._open:
            for file in (files := files_of(path)):
                self._add(file)
            if not self._storages:
                reason = "; ".join(self.losses) if files else "it holds no .mcap, .db3 or .bag file"
                raise InputError(f"{path} cannot be read as a bag: {reason}")
            self._open = self._open.pop_all()

    def topics(self, types: Sequence[str]) -> list[Topic]:
        """The topics of these types that have messages."""
        return sorted((t for t, count in self.counts.items() if count and t.type in types), key=lambda t: t.name)

    def records(self, topic: Topic) -> Iterator[Record]:
        """The topic's messages, each once and in order."""
        for storage in self._storages:
            for time, data in storage.records(topic) if topic in storage.counts else ():
                # No CDR message starts with these bytes, so compression shows without the metadata.
                if not topic.ros1 and data.startswith(ZSTD_MAGIC):
                    with suppress(zstandard.ZstdError):
                        data = inflate("zstd", data)
                yield time, data

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _add(self, file: Path) -> None:
        def lose(what: str) -> None:
            if (text := f"{file.name} {what}") not in self.losses:
                self.losses.append(text)

        try:
            plain = self._decompressed(file) if _start(file).startswith(ZSTD_MAGIC) else file
            start = _start(plain)
            opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
            if opener is None:
                lose("is no MCAP, sqlite3 or ROS 1 file" if start else "is empty")
                return
            storage = opener(plain, lose)
        except InputError:
            raise
        # The libraries' errors have no common base.
        except Exception as error:
            lose(f"cannot be opened ({getattr(error, 'strerror', None) or one_line(error)})")
            return
        self._open.callback(storage.close)
        self._storages.append(storage)
        for topic, count in storage.counts.items():
            self.counts[topic] = self.counts.get(topic, 0) + count

    def _decompressed(self, file: Path) -> Path:
        """A copy that can be searched. If the file is cut off or damaged, the copy is cut off."""
        copy = self._open.enter_context(NamedTemporaryFile(prefix="jsk_dl"))  # noqa: SIM115
        try:
            with file.open("rb") as packed, suppress(zstandard.ZstdError):
                shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True), copy)
            copy.flush()
        except OSError as error:
            raise InputError(f"cannot decompress {file} to {copy.name}: {error.strerror}; set TMPDIR") from None
        return Path(copy.name)


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(16)
