"""Writing a video file with OpenCV, which reports no error in writing and cannot take every file name."""

import os
import shutil
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.signals import CLEANUP_CALLBACKS
from jsk_dl_perception.writing import (
    StagedFile,
    can_be_staged,
    descriptor_path,
    is_stream,
    naming_write_errors,
    open_in_place,
)

VIDEO_CODECS = {".avi": "MJPG", ".mkv": "mp4v", ".mov": "mp4v", ".mp4": "mp4v"}
# The room that it takes to end a video: what FFmpeg has not written yet, and an index entry for each frame.
_BUFFER_BYTES = 1 << 18
_INDEX_BYTES_PER_FRAME = 32


class VideoWriter:
    """Writes a video file of one frame size. Raises InputError if it cannot be written whole.

    An earlier file stays until the new one is whole. A new one is ended before the disk is full, so that it plays.
    """

    def __init__(self, path: Path, size: tuple[int, int], rate: float) -> None:
        self._path = path
        self._size = size
        self._frame_count = 0
        self._largest_frame = 0
        self._bytes_written = 0
        self._lock = threading.Lock()
        self._is_stream = is_stream(path)
        self._replacement: StagedFile | None = None
        with ExitStack() as stack:
            self._descriptor = open_in_place(path, truncate=False)
            stack.callback(os.close, self._descriptor)
            if os.fstat(self._descriptor).st_size and can_be_staged(path):
                self._replacement = stack.enter_context(closing(StagedFile(path)))
                self._descriptor = self._replacement.file.fileno()
            else:
                stack.callback(self._remove_if_empty)
            self._writer = self._open_encoder(rate)
            self._open_files = stack.pop_all()
        CLEANUP_CALLBACKS.add(self.close)

    def add(self, pixels: Pixels) -> None:
        """Append a bgr8 frame, scaled to the video's size if it has another."""
        if self._frame_count and self._is_disk_nearly_full():
            self._end_early()
        height, width = pixels.shape[:2]
        with self._lock:
            self._writer.write(pixels if (width, height) == self._size else cv2.resize(pixels, self._size))
            self._frame_count += 1

    def close(self) -> None:
        """Finish the file, and check it. Any thread may do so, more than once."""
        CLEANUP_CALLBACKS.discard(self.close)
        with self._lock, self._open_files:
            if not self._writer.isOpened():
                return
            self._writer.release()
            if not self._is_stream:
                self._check_whole()
            if self._replacement:
                self._replacement.commit()

    def _open_encoder(self, rate: float) -> cv2.VideoWriter:
        suffix = self._path.suffix.lower()
        # OpenCV crashes on a name that is very long or not UTF-8, and takes the format from the suffix.
        with naming_write_errors(self._path), TemporaryDirectory() as folder:
            link = Path(folder, f"video{suffix}")
            link.symlink_to(descriptor_path(self._descriptor))
            writer = cv2.VideoWriter(str(link), cv2.VideoWriter.fourcc(*VIDEO_CODECS[suffix]), rate, self._size)
        if not writer.isOpened():
            if not self._is_stream:
                self._check_room()
            raise InputError(f"cannot write {self._path}: this OpenCV has no encoder for it; try .avi")
        return writer

    def _is_disk_nearly_full(self) -> bool:
        if self._is_stream:
            return False
        size = os.fstat(self._descriptor).st_size
        self._largest_frame = max(self._largest_frame, size - self._bytes_written)
        self._bytes_written = size
        disk = shutil.disk_usage(descriptor_path(self._descriptor))
        needed = _BUFFER_BYTES + 2 * self._largest_frame + _INDEX_BYTES_PER_FRAME * self._frame_count
        # Some file systems state no size at all.
        return bool(disk.total) and disk.free < needed

    def _end_early(self) -> None:
        outcome = "the earlier file is unchanged" if self._replacement else f"it ends after {self._frame_count} frames"
        self._replacement = None
        self.close()
        raise InputError(f"cannot write {self._path}: No space left on device, so {outcome}")

    def _check_whole(self) -> None:
        self._check_room()
        # The disk may have been full only for a while. FFmpeg writes nothing after an error, and the length comes last.
        capture = cv2.VideoCapture(str(descriptor_path(self._descriptor)), cv2.CAP_FFMPEG)
        stated_count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        capture.release()
        if stated_count <= 0:
            raise InputError(f"cannot write {self._path}: a part of it was lost, as happens when the disk is full")

    def _check_room(self) -> None:
        """Try to add a byte to the file, which meets the error that OpenCV has kept to itself."""
        with naming_write_errors(self._path):
            size = os.fstat(self._descriptor).st_size
            os.pwrite(self._descriptor, b"\0", size)
            os.ftruncate(self._descriptor, size)

    def _remove_if_empty(self) -> None:
        if self._path.is_file() and not self._path.is_symlink() and not self._path.stat().st_size:
            self._path.unlink()
