"""`jsk-dl eval --scheduler`, with real Dask processes on loopback."""

import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import DetectorError
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig
from jsk_dl_perception.settings import ProcessorSettings
from support import bags
from support import outliner as outliners
from support.bags import GROUND_TRUTH, frames
from support.labels import write
from support.machine import jsk_dl, start_python, wait_for
from support.scoring import refusal, result_of, without_timing
from support.sequences import LEFT, RIGHT, rows, write_images

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Dask:
    """A scheduler and its workers, which are killed when `stack` closes."""

    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self.scheduler = self._start("scheduler", "--port", 0)
        self.address = wait_for(self._address, 60)

    def _address(self):
        file = self._folder / "scheduler.json"
        return file.exists() and file.read_text().endswith("}") and json.loads(file.read_text())["address"]

    def _start(self, role, *arguments):
        where = "--scheduler-file", self._folder / "scheduler.json"
        variables = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self._folder)}
        process = start_python("-m", f"distributed.cli.dask_{role}", *LOOPBACK, *where, *arguments, env=variables)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def start_worker(self):
        return self._start("worker", "--nthreads", 1, "--no-nanny")


@pytest.fixture
def cluster():
    pytest.importorskip("distributed", reason="needs the cluster extra")
    from jsk_dl_perception.evaluation.inference import cluster

    return cluster


@pytest.fixture
def dask(cluster, tmp_path, model):
    with ExitStack() as stack:
        yield Dask(tmp_path, stack)


def has_a_bag_open(process):
    files = (os.path.realpath(f"/proc/{process.pid}/fd/{name}") for name in os.listdir(f"/proc/{process.pid}/fd"))
    return any(file.endswith(".mcap") for file in files)


def freeze_if_in_a_bag(worker):
    """Stop a worker and return True if it is in the middle of a task. Otherwise let it go on."""
    worker.send_signal(signal.SIGSTOP)
    os.waitpid(worker.pid, os.WUNTRACED)
    if has_a_bag_open(worker):
        return True
    worker.send_signal(signal.SIGCONT)
    return False


def start_eval(*arguments):
    return start_python(
        "-m", "jsk_dl_perception", *arguments, "--json", "-", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.extended
def test_two_workers_give_the_result_of_one_process_whatever_dies(dask, on_device, spotter, write_fleet, tmp_path):
    workers = [dask.start_worker(), dask.start_worker()]
    folder = write_fleet(count=5, length=16)
    (folder / "broken.mcap").write_text("not a bag")
    detector = "--model", spotter, "--device", on_device["device"], "--no-cpu-fallback"
    arguments = "eval", folder, "--labels", GROUND_TRUTH, *detector
    expected = without_timing(result_of(*arguments, "--checkpoints", tmp_path / "alone", status=2))
    assert expected["frames"]["labelled"] == 80 and 0 < expected["metrics"]["AP"] < 1

    def start_on_cluster(name):
        return start_eval(*arguments, "--scheduler", dask.address, "--checkpoints", tmp_path / name)

    def checkpoint_count(name):
        return len(list((tmp_path / name).glob("*.npz")))

    assert without_timing(json.loads(start_on_cluster("both").communicate()[0])) == expected

    client = start_on_cluster("one killed")
    wait_for(lambda: checkpoint_count("one killed") and freeze_if_in_a_bag(workers[0]))
    workers[0].kill()
    assert without_timing(json.loads(client.communicate()[0])) == expected

    client = start_on_cluster("stopped")
    wait_for(lambda: checkpoint_count("stopped") and freeze_if_in_a_bag(workers[1]))
    dask.scheduler.kill()
    assert "connection to the scheduler" in client.communicate()[1] and client.returncode == 1
    resumed = jsk_dl(*arguments, "--checkpoints", tmp_path / "stopped", "--json", "-")
    assert (
        "of 5 recordings were finished before" in resumed.stderr
        and without_timing(json.loads(resumed.stdout)) == expected
    )


@pytest.mark.extended
def test_masks_come_back_from_a_cluster(dask, write_fleet, tmp_path):
    dask.start_worker()
    arguments = "eval", write_fleet(count=2, length=2), "--model", outliners.write(tmp_path, "seg"), "--device", "cpu"
    result_of(*arguments, "--save-coco", tmp_path / "alone.json")
    result_of(*arguments, "--save-coco", tmp_path / "cluster.json", "--scheduler", dask.address)
    found = json.loads((tmp_path / "cluster.json").read_text())
    assert found == json.loads((tmp_path / "alone.json").read_text())
    assert len({entry["segmentation"]["counts"] for entry in found}) == 2


def test_a_word_that_is_also_a_folder_stays_a_word(tmp_path, monkeypatch):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    from jsk_dl_perception.evaluation.inference.cluster import _with_absolute_paths

    monkeypatch.chdir(tmp_path)
    (tmp_path / "person").mkdir()
    (tmp_path / "words").write_text("person")
    sent = [_with_absolute_paths(ProcessorSettings(label_names=each)).label_names for each in ("person", "words")]
    assert sent == ["person", str(tmp_path / "words")]


@pytest.mark.extended
def test_a_cluster_tracks_with_a_mask_that_is_named_by_a_relative_path(dask, model, tmp_path, monkeypatch):
    dask.start_worker()
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("mask.png", np.uint8([[0, 0], [0, 255]]))
    for name in "ab":
        write_images(tmp_path / name / "img1", [[LEFT, RIGHT]] * 3)
        write(tmp_path / name / "gt/gt.txt", rows(1, [1, 2]) + rows(2, [3]) + rows(3, [1, 2, 3], RIGHT))
    arguments = (
        "eval",
        "a",
        "b",
        "--labels",
        ".",
        "--class-map",
        "person=red",
        *model,
        "--track",
        "--ignore-mask",
        "mask.png",
    )
    result = result_of(*arguments, "--scheduler", dask.address)
    assert without_timing(result) == without_timing(result_of(*arguments))
    assert (result["metrics"]["tracks"]["IDF1"], result["labels"]["objects_out_of_view"]) == (pytest.approx(2 / 3), 6)


def test_a_scheduler_that_is_not_there(cluster, tmp_path, model, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    start = "eval", bags.humble(tmp_path / "run", frames([0])), *model, "--scheduler"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "no Dask scheduler answers" in refusal(*start, f"127.0.0.1:{deaf.getsockname()[1]}", status=1)
    assert "is no address" in refusal(*start, "ftp://127.0.0.1:1")


def test_a_worker_with_another_backend_or_version_ends_the_run(cluster, spotter, model):
    config = DetectorConfig(ProcessorSettings(model=str(spotter), device="cpu"))
    on_gpu = replace(cluster._load_info(config).identity, rung="cudnn-fp16")
    with pytest.raises(DetectorError, match="has rung cpu where the first had cudnn-fp16"):
        cluster._detect(config, on_gpu, topic=None, recording=None)
    with pytest.raises(DetectorError, match="another version of the package"):
        cluster._run_if_same_code("other", cluster._load_info, config)


def test_tasks_on_one_machine_take_the_lowest_free_number(cluster):
    with cluster._claim_task_number() as first, cluster._claim_task_number() as second:
        assert (first, second) == (0, 1)
    with cluster._claim_task_number() as again:
        assert again == 0
