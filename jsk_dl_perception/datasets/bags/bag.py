"""`Bag`: reads a bag of one file or several, in any storage format and compression, and finds its topics."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import zstandard

from jsk_dl_perception.datasets.bags import mcap_file, ros1_file, sqlite_file
from jsk_dl_perception.datasets.bags.messages import IMAGE_TYPES, deserialize, deserialize_as_ros2
from jsk_dl_perception.datasets.bags.storage import ZSTD_MAGIC, Record, ReportLoss, Storage, Topic, decompress
from jsk_dl_perception.datasets.bags.video_messages import VIDEO_TYPES, VideoPacket, read_packet
from jsk_dl_perception.errors import InputError, did_you_mean, one_line
from jsk_dl_perception.files import read_yaml
from jsk_dl_perception.images.files import natural_sort_key

METADATA = "metadata.yaml"
_SUFFIX = re.compile(r"\.(bag(\.active)?|(db3|mcap)(\.zstd)?)$", re.IGNORECASE)
#: The reader of each storage format, by the bytes with which its files start.
_READERS: dict[bytes, Callable[[Path, ReportLoss], Storage]] = {
    mcap_file.MAGIC: mcap_file.McapFile,
    ros1_file.MAGIC: ros1_file.open_ros1,
    sqlite_file.MAGIC: sqlite_file.SqliteFile,
}
_MAGIC_BYTES = max(map(len, _READERS))
_MAX_TOPICS_LISTED = 20


def is_bag_file(path: Path) -> bool:
    """Return whether the path has the suffix of a bag's file."""
    return bool(_SUFFIX.search(path.name))


def bag_name(path: Path) -> str:
    """Return a bag's name without its suffixes."""
    return _SUFFIX.sub("", path.name)


def bag_files(path: Path) -> list[Path]:
    """Return every file that is read of a bag: its `storage_files`, any logs that SQLite has left, and its metadata."""
    files = storage_files(path)
    logs = [log for file in files for log in sqlite_file.pending_logs(file)]
    metadata = [path / METADATA] if os.path.exists(path / METADATA) else []
    return [*files, *logs, *metadata]


def storage_files(path: Path) -> list[Path]:
    """Return the files of a bag's messages in order, with any missing ones that a folder's metadata lists."""
    if not path.is_dir():
        return [path]
    listed = _files_in_metadata(path)
    present = sorted(file for file in path.iterdir() if is_bag_file(file) and not file.name.startswith("."))
    # `ros2 bag play` leaves a decompressed copy beside each compressed file, so only one of each name is taken.
    by_name: dict[str, Path] = {}
    for file in (*filter(os.path.exists, listed), *present, *listed):
        by_name.setdefault(bag_name(file), file)
    return sorted(by_name.values(), key=natural_sort_key)


def _files_in_metadata(folder: Path) -> list[Path]:
    try:
        names = read_yaml(folder / METADATA)["rosbag2_bagfile_information"]["relative_file_paths"]
        files = [folder / Path(name).name for name in names]
    # All that is needed is in the files themselves, so the metadata may be absent or broken.
    except (InputError, KeyError, TypeError):
        return []
    return [file for file in files if is_bag_file(file) and "\0" not in file.name]


class Bag:
    """An open bag, to be used in a `with` block. Raises InputError if none of its files can be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: What is missing or damaged. It grows while the bag is read.
        self.losses: list[str] = []
        self.message_counts = Counter[Topic]()
        self._storages: list[Storage] = []
        files = storage_files(path)
        with ExitStack() as self._resources:
            for file in files:
                self._open_file(file)
            if not self._storages:
                reason = "; ".join(self.losses) if files else "it holds no .mcap, .db3 or .bag file"
                raise InputError(f"{path} cannot be read as a bag: {reason}")
            self._resources = self._resources.pop_all()

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def topics(self, types: Sequence[str]) -> list[Topic]:
        """Return the topics of these types that have messages, sorted by name."""
        topics = [topic for topic, count in self.message_counts.items() if count and topic.type in types]
        return sorted(topics, key=lambda topic: topic.name)

    def choose_topic(self, candidates: Sequence[Topic], name: str | None, *, kind: str, option: str) -> Topic:
        """Return the candidate of that name, or without a name the only one.

        Otherwise raises InputError, which lists the choices. It calls them `kind` topics, to be chosen with `option`.
        """
        matching = [topic for topic in candidates if not name or topic.name.strip("/") == name.strip("/")]
        if len(matching) == 1:
            return matching[0]
        in_use = [topic for topic, count in self.message_counts.items() if count]
        listed = candidates or in_use[:_MAX_TOPICS_LISTED]
        listing = "".join(f"\n  {topic.name}  ({self._describe(topic)})" for topic in listed)
        if matching:
            raise InputError(f"{self.path} has several {kind} topics; choose one with {option}:{listing}")
        wanted = f" {name}{did_you_mean(name, [topic.name for topic in candidates])}" if name else ""
        damage = "".join(f"; {loss}" for loss in self.losses)
        raise InputError(f"{self.path} has no {kind} topic{wanted}{damage}. It has:{listing or ' no messages'}")

    def records(self, topic: Topic) -> Iterator[Record]:
        """Yield the topic's messages, each once and in order."""
        for storage in self._storages:
            if topic not in storage.message_counts:
                continue
            for time, data in storage.records(topic):
                # No CDR message starts with these bytes, so compression shows without the metadata.
                if not topic.ros1 and data.startswith(ZSTD_MAGIC):
                    with suppress(zstandard.ZstdError):
                        data = decompress("zstd", data)
                yield time, data

    def messages(self, topic: Topic, convert: Callable[[Any, bytes], Any] | None = None) -> Iterator[tuple[int, Any]]:
        """Yield the time of recording and the ROS 2 form of each message of a topic with a standard type.

        `convert` gets each message and its record, and returns what is yielded. Bad ones are left out, as a loss.
        """
        loss = f"{topic.name} has messages that cannot be read"
        for time, data in self.records(topic):
            try:
                message = deserialize_as_ros2(topic, data)
                converted = convert(message, data) if convert else message
            except InputError:
                if loss not in self.losses:
                    self.losses.append(loss)
            else:
                yield time, converted

    def first_image(self, topic: Topic) -> Any:
        """Return the first message of an image or a video topic. None if that cannot be read, or for another type."""
        if topic.type not in (*IMAGE_TYPES, *VIDEO_TYPES):
            return None
        read = read_packet if topic.type in VIDEO_TYPES else deserialize
        record = next(self.records(topic), None)
        try:
            return read(topic, record[1]) if record else None
        except InputError:
            return None

    def _describe(self, topic: Topic) -> str:
        """Return the topic's image format, or else its type, and its number of messages."""
        image = self.first_image(topic)
        if hasattr(image, "step"):
            content = f"{image.encoding} {image.width}x{image.height}"
        elif isinstance(image, VideoPacket):
            content = f"{image.encoding} video"
        else:
            content = getattr(image, "format", "") or topic.type
        count = self.message_counts[topic]
        return f"{content}, {count} {'message' if count == 1 else 'messages'}"

    def _open_file(self, file: Path) -> None:
        """Add one file's reader, or record in `losses` why there is none."""

        def report_loss(what: str) -> None:
            loss = f"{file.name} {what}"
            if loss not in self.losses:
                self.losses.append(loss)

        try:
            readable = self._decompress_file(file) if _read_magic(file).startswith(ZSTD_MAGIC) else file
            start = _read_magic(readable)
            reader = next((reader for magic, reader in _READERS.items() if start.startswith(magic)), None)
            if reader is None:
                report_loss("is no MCAP, sqlite3 or ROS 1 file" if start else "is empty")
                return
            storage = reader(readable, report_loss)
        except InputError:
            raise
        # The libraries' errors have no common base.
        except Exception as error:
            report_loss(f"cannot be opened ({getattr(error, 'strerror', None) or one_line(error)})")
            return
        self._resources.callback(storage.close)
        self._storages.append(storage)
        self.message_counts.update(storage.message_counts)

    def _decompress_file(self, file: Path) -> Path:
        """Return a temporary, decompressed copy, in which a reader can seek. It ends where the file is damaged."""
        copy = self._resources.enter_context(NamedTemporaryFile(prefix="jsk_dl"))  # noqa: SIM115
        try:
            with file.open("rb") as compressed, suppress(zstandard.ZstdError):
                reader = zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)
                shutil.copyfileobj(reader, copy)
            copy.flush()
        except OSError as error:
            raise InputError(f"cannot decompress {file} to {copy.name}: {error.strerror}; set TMPDIR") from None
        return Path(copy.name)


def _read_magic(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_MAGIC_BYTES)
