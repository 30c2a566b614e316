"""The pool of forked processes: order, errors, logs, and that no process is left."""

import logging
import os
import signal
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from jsk_dl_perception import DetectorError, InputError
from jsk_dl_perception.evaluation.forking import ForkedPool, forked_map, useful_process_count
from support.machine import start_python, wait_for

SLEEPING_POOL = """
import os, sys, time
from jsk_dl_perception.evaluation.forking import forked_map
from jsk_dl_perception.signals import run_until_stopped

def sleep(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(100)

sys.exit(run_until_stopped(lambda: len(list(forked_map(sleep, range(9), 2))), 130))
"""


def has_ended(process_id):
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_are_in_order_and_few_wait_for_a_slow_one():
    taken = []

    def tasks():
        for number in range(40):
            taken.append(number)
            # Larger than a socket holds, in both directions.
            yield bytes([number]) * 500_000

    def work(data):
        time.sleep(0 if data[0] else 0.2)
        return data, os.getpid()

    process_ids = set()
    with closing(ForkedPool(work, 3)) as pool:
        for number, (data, process_id) in enumerate(pool.map(tasks())):
            assert data == bytes([number]) * 500_000 and len(taken) <= number + 13
            process_ids.add(process_id)
    assert number == 39 and len(process_ids) == 3 and not any(map(psutil.pid_exists, process_ids))


@pytest.mark.parametrize(("raised", "expected"), [(InputError, InputError), (KeyError, RuntimeError)])
def test_an_error_comes_after_the_results_before_it(raised, expected):
    def work(number):
        if number == 5:
            raise raised("the fifth")
        return number

    results = forked_map(work, range(9), 2)
    assert [next(results) for _ in range(5)] == [*range(5)]
    with pytest.raises(expected, match="the fifth"):
        next(results)


def test_a_process_that_dies_is_an_error():
    with pytest.raises(DetectorError, match="processes ended by signal 9"):
        list(forked_map(lambda number: number == 3 and signal.raise_signal(signal.SIGKILL), range(9), 2))


def test_what_every_process_logs_is_logged_once(caplog):
    list(forked_map(lambda _: logging.warning("the %s is lost", "worker"), range(9), 2))
    assert caplog.messages == ["the worker is lost"]


def test_without_room_for_a_process_the_work_is_done_here(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(forked_map(lambda _: os.getpid(), range(9), 2)) == [os.getpid()] * 9


@pytest.mark.parametrize(("cores", "expected"), [(2, 0), (4, 0), (8, 6), (64, 14)])
def test_a_small_board_forks_nothing(monkeypatch, cores, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    assert useful_process_count() == expected


@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.kill, signal.SIGKILL, -9), (os.killpg, signal.SIGINT, 130)], ids=["kill", "^C"]
)
def test_a_stopped_command_leaves_no_process(send, number, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_python("-c", SLEEPING_POOL, start_new_session=True, **pipes) as command:
        process_ids = [int(command.stdout.readline()) for _ in range(2)]
        send(command.pid, number)
        assert command.communicate(timeout=30) == ("", "") and command.returncode == status
    wait_for(lambda: all(map(has_ended, process_ids)))
