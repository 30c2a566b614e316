"""A client that misbehaves, beside one that must not notice."""

import json
import os
import signal
import socket
import subprocess
from contextlib import closing, suppress
from dataclasses import asdict

import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.engines.base import DetectionParams, EngineOptions
from jsk_dl_perception.errors import BackendError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.address import CODE_CHECKSUM
from jsk_dl_perception.worker.client.connection import Connection, connect
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.protocol import error_reply, send
from jsk_dl_perception.worker.shared_buffer import SharedBuffer
from support.damage import assert_withstands, damaged_bytes, damaged_fields
from support.machine import peak_memory, processes, start_python, worker_of
from support.spotter import scene

RED = scene(("red", 0, 0))
QUERY = DetectionParams(0.25, 0.5, 10)


@pytest.fixture
def bystander(spotter):
    with Detector(spotter, device="cpu") as detector:
        before = set(processes())
        yield detector
        assert (detector.detect(RED).labels, detector.worker_faults) == (["red"], 0)
        assert before <= set(processes())


def order_for(model):
    return LoadRequest.of(Descriptor(str(model)), EngineOptions())


def assert_cut_off(message, capacity=0):
    with connect("cpu", child_environment()) as connection:
        if isinstance(message, bytes):
            connection.send(message)
        else:
            slot = SharedBuffer.create(capacity)
            send(connection, message, slot)
            os.close(slot)
        connection.settimeout(10)
        assert connection.recv(100) == b""


def test_nonsense_ends_only_its_own_connection(bystander, spotter):
    order = asdict(order_for(spotter))
    for message in [b"\x80\x04 not json", b"[]", b"[" * 60000, b'{"load": 1}', {"load": {"descriptor": None}}, {}]:
        assert_cut_off(message)
    for change in [
        {"options": {**order["options"], "cpu_threads": 10**6}},
        {"options": {**order["options"], "precision": "int3"}},
        {"descriptor": {**order["descriptor"], "weights": 0}},
        {"stamp": []},
    ]:
        assert_cut_off({"load": order | change, "client": "", "edition": CODE_CHECKSUM})
    assert_cut_off({"load": order, "client": "", "edition": CODE_CHECKSUM}, capacity=1 << 40)


def test_a_nonsensical_frame_ends_only_its_own_connection(bystander, spotter):
    good = {"size": [320, 320], "layout": "bgr8", "query": vars(QUERY)}
    for change in [
        {"size": [4000, 4000]},
        {"size": [-1, 5]},
        {"size": [2.5, 3]},
        {"layout": "smell"},
        {"query": {**vars(QUERY), "score_thresh": float("nan")}},
        {"query": {**vars(QUERY), "max_detections": 10**9}},
        {"query": {**vars(QUERY), "classes": [10**30]}},
    ]:
        with closing(Connection("cpu", child_environment())) as lane:
            lane.load(order_for(spotter), "")
            lane.submit(Frame(RED, "bgr8"), QUERY)
            assert len(lane.collect()) == 1
            send(lane._connection, good | change)
            with pytest.raises(DetectorError, match="closed the connection"):
                lane.collect()


def damaged_message(message, seed):
    text = json.dumps(message)
    return (
        json.dumps(damaged_fields(json.loads(text), seed)).encode() if seed % 4 else damaged_bytes(text.encode(), seed)
    )


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["load", "frame"])
def test_a_damaged_request_is_answered_or_ends_only_its_own_connection(bystander, spotter, kind):
    order = order_for(spotter)
    before = peak_memory(worker_of("cpu"))
    requests = {
        "load": {"load": asdict(order), "client": "", "edition": CODE_CHECKSUM},
        "frame": {"size": [320, 320], "layout": "bgr8", "query": vars(QUERY)},
    }

    def ask(seed):
        with closing(Connection("cpu", child_environment())) as lane:
            if kind == "frame":
                lane.load(order, "")
            slot = lane._new_slot(RED.nbytes)
            socket.send_fds(lane._connection, [damaged_message(requests[kind], seed) or b" "], [slot])
            os.close(slot)
            lane._receive()

    with closing(Connection("cpu", child_environment())) as keeper:
        keeper.load(order, "")
        assert_withstands(ask, 150)
    assert peak_memory(worker_of("cpu")) < before + (100 << 20)


def test_a_damaged_reply_is_a_fault_of_the_worker(monkeypatch):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    monkeypatch.setattr("jsk_dl_perception.worker.client.connection.connect", lambda *_: ours)
    replies = [{"count": 1}, error_reply(BackendError("no")), {"count": 0, "more": [1]}]

    def ask(seed):
        lane.submit(Frame(RED, "bgr8"), QUERY)
        theirs.recv(1 << 16)
        theirs.send(damaged_message(replies[seed % 3], seed) or b" ")
        assert lane.collect().shape[1] == 6

    with theirs, closing(Connection("cpu", {})) as lane:
        os.close(lane._new_slot(RED.nbytes))
        assert_withstands(ask, 300)


def test_a_model_that_is_a_pipe_holds_up_no_loading(bystander, spotter, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with (
        closing(Connection("cpu", child_environment())) as lane,
        pytest.raises(DetectorError, match="must be ordinary files"),
    ):
        lane.load(LoadRequest(Descriptor(str(tmp_path / "pipe.onnx")), EngineOptions(), ""), "")


def test_a_client_that_never_reads_or_never_speaks(bystander, spotter):
    with connect("cpu", child_environment()), closing(Connection("cpu", child_environment())) as lane:
        lane.load(order_for(spotter), "")
        for _ in range(600):
            lane.submit(Frame(RED, "bgr8"), QUERY)
            assert bystander.detect(RED).labels == ["red"]


def test_a_client_that_is_stopped_with_frames_in_flight(bystander, spotter):
    script = f"""
import itertools, numpy
from jsk_dl_perception import Detector
for _ in Detector({str(spotter)!r}, device="cpu").detect_many(itertools.repeat(numpy.zeros((64, 64, 3), "u1"))):
    print(flush=True)
"""
    with start_python("-c", script, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        try:
            with Detector(spotter, device="cpu", cpu_threads=3) as newcomer:
                assert newcomer.detect(RED).labels == ["red"]
        finally:
            client.kill()


def test_a_client_that_leaks_connections(bystander):
    connections = []
    with suppress(DetectorError):
        while len(connections) < 900:
            connections.append(connect("cpu", child_environment()))
    try:
        assert len(connections) > 500 and bystander.detect(RED).labels == ["red"]
    finally:
        list(map(socket.socket.close, connections))


def test_memory_that_could_shrink_under_the_worker_is_refused():
    with open(os.memfd_create("unsealed", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(1 << 21)
        with pytest.raises(ValueError, match="not sealed"):
            SharedBuffer(file.fileno())
