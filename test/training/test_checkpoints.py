"""Writing and reading checkpoints."""

import os
import resource
import signal
import tracemalloc

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.training.checkpoints import Checkpoint, History, read_arrays, read_checkpoint, write_checkpoint
from jsk_dl_perception.training.config import TrainingConfig
from support.machine import start_python

CHECKPOINT = Checkpoint(TrainingConfig(seed=3), ["血小板", 'a "b"'], "[net]\nwidth=32\n", "abc", History(7))


def test_every_array_is_read_back(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.float32),
        "transposed": np.arange(24, dtype=np.float32).reshape(2, 3, 4).T,
        "scale": np.array(1024.5),
        "tracker": np.array(-5),
    }
    write_checkpoint(tmp_path / "c", CHECKPOINT, arrays)
    found, _ = read_arrays(tmp_path / "c")
    assert read_checkpoint(tmp_path / "c") == CHECKPOINT and found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_writing_copies_no_array(tmp_path):
    arrays = {name: np.ones(1 << 20, np.float32) for name in "abcd"}
    tracemalloc.start()
    try:
        write_checkpoint(tmp_path / "c", CHECKPOINT, arrays)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < arrays["a"].nbytes / 4


def test_others_may_read_it_if_the_umask_says_so(tmp_path):
    before = os.umask(0o022)
    try:
        write_checkpoint(tmp_path / "c", CHECKPOINT, {})
    finally:
        os.umask(before)
    assert (tmp_path / "c").stat().st_mode & 0o777 == 0o644


def test_a_failed_write_is_named_and_leaves_the_old_checkpoint(tmp_path):
    path = tmp_path / "last.safetensors"
    write_checkpoint(path, CHECKPOINT, {})
    before = path.read_bytes()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard_limit))
    try:
        with pytest.raises(InputError, match=r"cannot write .*last\.safetensors: .*File too large"):
            write_checkpoint(path, CHECKPOINT, {"large": np.ones(1 << 20, np.float32)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_what_a_killed_write_has_left_is_removed_by_the_next(tmp_path):
    path = tmp_path / "last.safetensors"
    # Python ignores SIGXFSZ. By default it kills the process, here in the middle of the write.
    code = f"""
import pathlib, resource, signal, numpy
from jsk_dl_perception.training.checkpoints import Checkpoint, History, TrainingConfig, write_checkpoint
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
checkpoint = Checkpoint(TrainingConfig(), [], "", "", History(7))
write_checkpoint(pathlib.Path({str(path)!r}), checkpoint, {{"large": numpy.ones(1 << 20)}})
"""
    assert start_python("-c", code).wait() == -signal.SIGXFSZ
    assert len(list(tmp_path.glob(".tmp*"))) == 1
    write_checkpoint(path, CHECKPOINT, {})
    assert list(tmp_path.iterdir()) == [path]
