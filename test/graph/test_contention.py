"""ONNX Runtime's threads spin only while they have the cores to themselves."""

import os
import time

import numpy as np
import psutil
import pytest

from jsk_dl_perception.graph import contention
from jsk_dl_perception.graph.contention import Contention, Usage
from jsk_dl_perception.graph.sessions import open_session
from support import spotter
from support.machine import start_python, wait_for


def runs_until_change(judge, available_cores):
    """Return how many runs of an eighth of a second change the judgement, or None if a thousand do not."""
    before = judge.is_busy
    for count in range(1, 1000):
        judge.add_run(Usage(5, 7), Usage(5.125, 7 + available_cores / 8))
        if judge.is_busy != before:
            return count
    return None


def test_busy_cores_are_noticed_at_once_and_trusted_later_each_time():
    judge = Contention(threads=2)
    changes = [runs_until_change(judge, cores) for _ in range(7) for cores in (8, 1.5)]
    assert changes[0::2] == [3, 8, 22, 65, 195, 480, 480] and changes[1::2] == [3] * 7


def test_a_light_load_changes_nothing_either_way():
    judge = Contention(threads=4)
    assert [runs_until_change(judge, cores) for cores in (3.8, 3.9, 3.8)] == [None, 3, None]


def test_only_this_processs_cores_count(tmp_path, monkeypatch):
    statistics = tmp_path / "stat"
    monkeypatch.setattr(contention, "_STATISTICS", statistics)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 3})
    monkeypatch.setattr(time, "process_time", lambda: 10)
    assert Usage.now().available_seconds == 10
    rows = [f"cpu{core} 7 7 7 100 20 7 7 5 0 0\n" for core in ("", 0, 1, 3, 13)]
    statistics.write_text("".join(rows) + "intr 1 2\n")
    assert Usage.now().available_seconds == 12.5


@pytest.mark.extended
def test_a_busy_process_ends_the_spinning_with_the_same_results_and_threads():
    cores = os.sched_getaffinity(0)
    inputs = {"images": np.random.default_rng(0).random((1, 3, 64, 64), np.float32)}
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        session = open_session(spotter.build(busywork=4), threads=2)
        expected = session.run(inputs)
        threads = psutil.Process().num_threads()

        def spins():
            assert np.array_equal(session.run(inputs), expected) and psutil.Process().num_threads() <= threads
            options = session._session._session.get_session_options()
            return options.get_session_config_entry("session.intra_op.allow_spinning") == "1"

        assert not spins()
        session._contention.is_busy = False
        assert spins()
        with start_python("-c", "while True: pass") as busy:
            try:
                wait_for(lambda: not all(spins() for _ in range(20)))
            finally:
                busy.kill()
    finally:
        os.sched_setaffinity(0, cores)
