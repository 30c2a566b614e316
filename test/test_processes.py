"""Starting, watching and stopping child processes."""

import signal
import subprocess

import psutil
import pytest

from jsk_dl_perception.processes import (
    TICK_SECONDS,
    MonitoredChild,
    RunningTime,
    describe_exit,
    last_output_line,
    start_child,
    stop_child,
)
from support.machine import start_python, wait_for

REPORTING_CHILD = """
import os, time
from jsk_dl_perception.processes import Reporter

def main(reporter_argument, ending):
    reporter = Reporter(reporter_argument)
    reporter.send({"id": os.getpid()})
    reporter.send({"text": "x" * 100_000})
    if ending == "crash":
        os.abort()
    if ending == "hang":
        time.sleep(999)
"""
PARENT = """
import time
from jsk_dl_perception.processes import MonitoredChild
with MonitoredChild("child", "hang") as child:
    reports = child.reports()
    process_id = next(reports)["id"]
    next(reports)
    print(process_id, flush=True)
    time.sleep(999)
"""


def test_a_child_gets_its_arguments_as_text_and_imports_nothing_from_the_current_folder(shadow, tmp_path):
    shadow("child", "import colorsys\ndef main(*arguments): print(arguments)")
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "colorsys.py").write_text("raise SystemExit(3)")
    child = start_child("child", 1, "two words", cwd=folder, stdout=subprocess.PIPE)
    assert child.communicate()[0] == b"('1', 'two words')\n"
    assert stop_child(child, 1) == 0


def test_stopping_gives_up_on_a_child_that_does_not_end(shadow):
    shadow(
        "child",
        "import signal, time\ndef main(): signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(999)",
    )
    with start_child("child", stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        after_terminate = stop_child(child, 0.1, signal.SIGTERM)
        after_kill = stop_child(child, 30)
    assert (after_terminate, after_kill) == (None, -signal.SIGKILL)


@pytest.mark.parametrize(("ending", "words"), [("return", "with status 0"), ("crash", "by signal 6 (Aborted)")])
def test_every_report_arrives_whole_however_the_child_ends(shadow, ending, words):
    shadow("child", REPORTING_CHILD)
    with MonitoredChild("child", ending) as child:
        assert list(child.reports()) == [{"id": child.process.pid}, {"text": "x" * 100_000}]
        assert describe_exit(child.process.wait(30)) == f"ended {words}"


def test_a_child_that_hangs_is_reported_at_the_scaled_limit_and_killed(shadow, monkeypatch):
    shadow("child", REPORTING_CHILD)
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "0.1")
    with MonitoredChild("child", "hang") as child, pytest.raises(TimeoutError, match=r"^hung for 0\.3 s$"):
        for _ in child.reports():
            child.set_time_limit(3)
    assert child.process.wait(30) == -signal.SIGKILL


def test_a_child_ends_with_its_parent(shadow):
    shadow("child", REPORTING_CHILD)
    with start_python("-c", PARENT, stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)


def test_time_in_which_the_process_was_suspended_is_not_running_time(monkeypatch):
    times = iter([0.0, 0.125, 3600.0])
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(times))
        clock = RunningTime()
        laps = [clock.lap(), clock.lap()]
    assert laps == [0.125, 2 * TICK_SECONDS]


@pytest.mark.parametrize(
    ("output", "quoted"), [(b"", ""), (b"first\nlast\n====\n", ": last"), (b"\xa9 cut", ": \ufffd cut")]
)
def test_a_childs_last_line_is_quoted(output, quoted):
    assert last_output_line(output) == quoted
