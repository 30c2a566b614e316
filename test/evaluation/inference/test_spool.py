"""Records that are kept out of memory."""

import os
import pickle
import tempfile
import tracemalloc

import pytest

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference import spool
from jsk_dl_perception.evaluation.inference.spool import Spool


@pytest.fixture(autouse=True)
def own_file(monkeypatch):
    """Keep the spools that earlier tests have left from sharing their file."""
    monkeypatch.setattr(spool, "_shared_file", type(spool._shared_file)())


def open_files():
    return set(os.listdir("/proc/self/fd"))


def test_spools_share_one_file_that_goes_with_the_last():
    before = open_files()
    spools = [Spool() for _ in range(50)]
    for record in (b"first %d", b"%d"):
        for number in range(len(spools)):
            spools[number].append(record % number)
            spools[number].append(b"")
    assert list(spools[7]) == list(pickle.loads(pickle.dumps(spools[7]))) == [b"first 7", b"", b"7", b""]
    assert len(open_files()) <= len(before) + 1
    spools.clear()
    assert len(open_files()) <= len(before)


def test_records_take_no_memory():
    tracemalloc.start()
    records = Spool(bytes([number]) * 100_000 for number in range(200))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e6 and records[199] == bytes([199]) * 100_000


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(InputError, match="No space left on device; set TMPDIR"):
        Spool([b"mask"])
