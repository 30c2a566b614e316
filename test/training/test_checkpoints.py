import os
import tracemalloc

import numpy as np

from jsk_dl_perception.training.checkpoints import Checkpoint, History, read_arrays, read_checkpoint, write_checkpoint

FACTS = Checkpoint({"seed": 3}, ["血小板", 'a "b"'], "[net]\nwidth=32\n", "abc", History(7))


def test_the_safetensors_library_reads_back_every_array(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.float32),
        "transposed": np.arange(24, dtype=np.float32).reshape(2, 3, 4).T,
        "scale": np.array(1024.5),
        "tracker": np.array(-5),
    }
    write_checkpoint(tmp_path / "c", FACTS, arrays)
    found, _ = read_arrays(tmp_path / "c")
    assert read_checkpoint(tmp_path / "c") == FACTS and found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_writing_copies_no_array(tmp_path):
    arrays = {name: np.ones(1 << 20, np.float32) for name in "abcd"}
    tracemalloc.start()
    try:
        write_checkpoint(tmp_path / "c", FACTS, arrays)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < arrays["a"].nbytes / 4


def test_others_may_read_it_if_the_umask_says_so(tmp_path):
    before = os.umask(0o022)
    try:
        write_checkpoint(tmp_path / "c", FACTS, {})
    finally:
        os.umask(before)
    assert (tmp_path / "c").stat().st_mode & 0o777 == 0o644
