"""Many bags: checkpoints, and real Dask processes on loopback."""

import hashlib
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

from support import bags
from support import spotter as spotters
from support.bags import TRUTH, frames, square, truth
from support.machine import jsk_dl, start_python, wait_for
from support.scoring import command, refusal, result_of, timeless

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


def fleet(folder, count=3, length=4):
    """Bag n has n frames that are labelled wrongly, so that no two are alike."""
    for n in range(count):
        wrong = [(TRUTH, 1, bags.boxes(bags.stamp(at), ("red", square(40)))) for at in range(n)]
        bags.mcap_file(folder / f"robot{n}/run", frames(range(length)) + wrong + truth(range(n, length)))
    return folder


def test_a_bad_bag_does_not_end_the_run_and_the_good_ones_are_kept(tmp_path, model, cache):
    folder = fleet(tmp_path / "fleet")
    arguments = "eval", folder, "--labels", TRUTH, *model
    expected = result_of(*arguments, "--save-bag", tmp_path / "saved")
    assert list(cache.rglob("*.npz")) == [] and len(list((tmp_path / "saved").glob("run-?.detections.mcap"))) == 3
    good = (bad := folder / "robot1/run.mcap").read_bytes()
    bad.write_text("not a bag")
    result = result_of(*arguments, "--min-ap", 0, status=2)
    assert result["partial"] and result["frames"]["processed"] == 8 and "is no MCAP" in result["sources"][1]["error"]
    kept = {path: path.stat().st_mtime_ns for path in cache.rglob("*.npz")}
    bad.write_bytes(good)
    assert timeless(result_of(*arguments, "--checkpoints", cache / "checkpoints")) == timeless(expected)
    assert len(kept) == 2 and all(path.stat().st_mtime_ns == time for path, time in kept.items())


def test_a_checkpoint_is_not_used_for_anything_else_or_when_it_is_damaged(tmp_path, model):
    path = bags.mcap_file(tmp_path / "run", frames(range(2)))
    kept = tmp_path / "kept"
    arguments = "eval", path, *model, "--checkpoints", kept
    command(*arguments)
    (file,) = kept.iterdir()
    os.truncate(file, 300)
    outcome = command(*arguments)
    assert "is run again" in outcome.log and "2 red" in outcome.out
    assert result_of(*arguments, "--score-thresh", 0.99)["counts"] == {}
    bags.mcap_file(path, frames(range(3)))
    assert result_of(*arguments)["counts"] == {"red": 3}
    outcome = command(*arguments[:-1], path / "kept")
    assert "will not resume" in outcome.log and "3 red" in outcome.out


def test_new_weights_in_an_exports_external_data_are_another_model(tmp_path):
    model = tmp_path / "m.onnx"
    data = tmp_path / "m.data"
    onnx.save(spotters.build(), model, save_as_external_data=True, location=data.name, size_threshold=0)
    path = bags.mcap_file(tmp_path / "run", frames([0]))
    kept = tmp_path / "kept"
    for _ in range(2):
        result = result_of("eval", path, "--model", model, "--device", "cpu", "--checkpoints", kept)
        assert result["model"]["sha256"] == hashlib.sha256(model.read_bytes() + data.read_bytes()).hexdigest()
        data.write_bytes(data.read_bytes() + b"\0")
    assert len(list(kept.iterdir())) == 2


def test_a_checkpoint_of_format_version_1_is_found_and_opens(tmp_path, spotter, model):
    """Users keep these files. Whatever changes, this test must pass as it stands."""
    path = bags.mcap_file(tmp_path / "run", frames([0]))
    form = {"size": [64, 64], "resize": "letterbox"} | dict.fromkeys(("channels", "mean", "std", "pad"))
    identity = {"sha256": hashlib.sha256(spotter.read_bytes()).hexdigest(), "config_sha256": None, "head": "yolov8"}
    identity |= {"input": form, "names": ["red", "green", "blue"], "class_ids": [0, 1, 2], "rung": "cpu"}
    identity |= {"score_thresh": 0.25, "nms_thresh": 0.7, "max_detections": 100, "multi_label": False}
    key = json.dumps([[identity, None], [[str(path), path.stat().st_size, path.stat().st_mtime_ns]]], sort_keys=True)
    texts = {
        "format_version": 1,
        "topic": "/old",
        "names": identity["names"],
        "tags": ["c"],
        "skipped": [],
        "losses": [],
    }
    frame = [
        ("stamp", "i8"),
        ("time", "i8"),
        ("tag", "u4"),
        ("size", "u4", 2),
        ("end", "i8"),
        ("ms", "f4"),
        ("done", "?"),
    ]
    np.savez(
        tmp_path / hashlib.sha256(key.encode()).hexdigest()[:32],
        texts=np.frombuffer(json.dumps(texts).encode(), "u1"),
        frames=np.array([(1, 2, 0, (320, 320), 1, 7.5, True)], frame),
        detections=np.array([((0, 0, 9, 9), 0.5, 2)], [("box", "f4", 4), ("score", "f4"), ("name", "u4")]),
    )
    result = result_of("eval", path, *model, "--checkpoints", tmp_path)
    assert (result["counts"], result["timing"]["latency_ms"]["max"]) == ({"blue": 1}, 7.5)


class Dask:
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

    def worker(self):
        return self._start("worker", "--nthreads", 1, "--no-nanny")


@pytest.fixture
def dask(tmp_path, model):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    with ExitStack() as stack:
        yield Dask(tmp_path, stack)


def is_reading(process):
    files = (os.path.realpath(f"/proc/{process.pid}/fd/{name}") for name in os.listdir(f"/proc/{process.pid}/fd"))
    return any(file.endswith(".mcap") for file in files)


def start_eval(*arguments):
    return start_python(
        "-m", "jsk_dl_perception", *arguments, "--json", "-", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_two_workers_give_the_result_of_one_process_whatever_dies(dask, on_device, spotter, tmp_path):
    workers = [dask.worker(), dask.worker()]
    folder = fleet(tmp_path / "fleet", count=5, length=16)
    (folder / "broken.mcap").write_text("not a bag")
    arguments = (
        "eval",
        folder,
        "--labels",
        TRUTH,
        "--model",
        spotter,
        "--device",
        on_device["device"],
        "--no-cpu-fallback",
    )
    expected = timeless(result_of(*arguments, "--checkpoints", tmp_path / "alone", status=2))
    assert expected["frames"]["labelled"] == 80 and 0 < expected["metrics"]["AP"] < 1

    def spread(name):
        return start_eval(*arguments, "--scheduler", dask.address, "--checkpoints", tmp_path / name)

    def finished(name):
        return len(list((tmp_path / name).glob("*.npz")))

    def caught_in_a_bag(worker):
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)
        return is_reading(worker) or worker.send_signal(signal.SIGCONT)

    assert timeless(json.loads(spread("both").communicate()[0])) == expected

    client = spread("one killed")
    wait_for(lambda: finished("one killed") and caught_in_a_bag(workers[0]))
    workers[0].kill()
    assert timeless(json.loads(client.communicate()[0])) == expected

    client = spread("stopped")
    wait_for(lambda: finished("stopped") and caught_in_a_bag(workers[1]))
    dask.scheduler.kill()
    assert "connection to the scheduler" in client.communicate()[1] and client.returncode == 1
    resumed = jsk_dl(*arguments, "--checkpoints", tmp_path / "stopped", "--json", "-")
    assert "of 5 recordings were finished before" in resumed.stderr and timeless(json.loads(resumed.stdout)) == expected


def test_a_scheduler_that_is_not_there(tmp_path, model, monkeypatch):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    monkeypatch.setattr("jsk_dl_perception.evaluation.inference.cluster._CONNECT_SECONDS", 0.3)
    start = "eval", bags.humble(tmp_path / "run", frames([0])), *model, "--scheduler"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "no Dask scheduler answers" in refusal(*start, f"127.0.0.1:{deaf.getsockname()[1]}", status=1)
    assert "is no address" in refusal(*start, "ftp://127.0.0.1:1")


def test_a_worker_on_another_rung_or_version_ends_the_run(tmp_path, spotter, model):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    from jsk_dl_perception import DetectorError
    from jsk_dl_perception.evaluation.inference import cluster
    from jsk_dl_perception.evaluation.inference.detector import Setup
    from jsk_dl_perception.settings import DETECTOR

    setup = Setup({name: each.default for name, each in DETECTOR.items()} | {"model": str(spotter), "device": "cpu"})
    first = cluster._describe(setup)
    first.identity["rung"] = "cudnn-fp16"
    with pytest.raises(DetectorError, match="has rung cpu where the first had cudnn-fp16"):
        cluster._detect(setup, first, None, None)
    with pytest.raises(DetectorError, match="another version of the package"):
        cluster._if_same_code("other", cluster._describe, setup)
    with cluster._place() as one, cluster._place() as two:
        assert (one, two) == (0, 1)
    with cluster._place() as again:
        assert again == 0
