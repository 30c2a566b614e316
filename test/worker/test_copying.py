import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jsk_dl_perception.worker.client import copying


@pytest.mark.parametrize(("cores", "helpers"), [(1, 0), (4, 1), (16, 2)])
def test_every_row_is_there_when_the_copy_returns(monkeypatch, cores, helpers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    copying._helpers.cache_clear()
    before = set(threading.enumerate())
    pixels = np.random.default_rng(0).integers(1, 256, (721, 1281, 3), np.uint8)

    def copied(source):
        target = np.zeros_like(source, order="C")
        copying.copy_pixels(target, source)
        return np.array_equal(target, source)

    assert copied(pixels) and len(set(threading.enumerate()) - before) == helpers
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(copied, [pixels, pixels[::-1, 1:], pixels.reshape(1, -1, 3), pixels[:9]] * 5))
    copying._helpers.cache_clear()
