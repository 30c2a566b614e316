import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jsk_dl_perception.settings import MAX_DETECTIONS
from jsk_dl_perception.worker import shared_buffer
from jsk_dl_perception.worker.shared_buffer import MODEL_INFO_FORMAT, AnswerFormat, SharedBuffer, create_buffer_file


@pytest.mark.parametrize(("cores", "threads"), [(1, 0), (4, 1), (16, 2)])
def test_every_row_is_there_when_the_copy_returns(monkeypatch, cores, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    shared_buffer._copy_threads.cache_clear()
    before = set(threading.enumerate())
    pixels = np.random.default_rng(0).integers(1, 256, (721, 1281, 3), np.uint8)

    def copied(source):
        target = np.zeros_like(source, order="C")
        shared_buffer.copy_in_parallel(target, source)
        return np.array_equal(target, source)

    assert copied(pixels)
    assert len(set(threading.enumerate()) - before) == threads
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(copied, [pixels, pixels[::-1, 1:], pixels.reshape(1, -1, 3), pixels[:9]] * 5))
    shared_buffer._copy_threads.cache_clear()


@pytest.mark.parametrize("extras", [{}, {"keypoints": (17, 3)}])
def test_the_longest_answer_leaves_the_pixels_and_the_progress_alone(extras):
    answer_format = AnswerFormat.of_detections(extras)
    with create_buffer_file(answer_format, pixel_bytes=12) as file:
        client = SharedBuffer(file.fileno(), answer_format)
        worker = SharedBuffer(file.fileno(), answer_format)
    client.pixels((2, 2, 3))[:] = 7
    client.progress = "x" * 127
    worker.answer[:] = np.ones(MAX_DETECTIONS, answer_format.dtype)
    assert (client.answer["score"] == 1).all()
    assert (worker.pixels((2, 2, 3)) == 7).all()
    assert worker.progress == "x" * 127


def test_memory_that_could_shrink_under_the_worker_is_refused():
    with open(os.memfd_create("unsealed", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(1 << 21)
        with pytest.raises(ValueError, match="not sealed"):
            SharedBuffer(file.fileno(), MODEL_INFO_FORMAT)
