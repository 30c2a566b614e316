"""A client that misbehaves, beside one that must not notice."""

import json
import os
import signal
import socket
import subprocess
from contextlib import closing, suppress

import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.engines.backends import CPU, backend_named
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.results import result_dtype
from jsk_dl_perception.errors import BackendError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.client.connection import Connection
from jsk_dl_perception.worker.client.startup import connect
from jsk_dl_perception.worker.messages import FrameRequest, LoadMessage, LoadRequest
from jsk_dl_perception.worker.protocol import CODE_CHECKSUM, encode_error, send
from jsk_dl_perception.worker.shared_buffer import MODEL_INFO_FORMAT, AnswerFormat, create_buffer_file
from support.damage import assert_withstands, damaged_bytes, damaged_fields
from support.machine import peak_memory, processes, start_python, worker_of
from support.spotter import scene

RED = scene(("red", 0, 0))
PARAMS = DetectionParams(score_thresh=0.25, nms_thresh=0.5, max_detections=10)
FRAME_FIELDS = json.loads(FrameRequest((320, 320), "bgr8", PARAMS).encode())


@pytest.fixture
def bystander(spotter):
    """Yield a detector, and check afterwards that it has kept its worker."""
    with Detector(spotter, device="cpu") as detector:
        before = set(processes())
        yield detector
        assert (detector.detect(RED).labels, detector.worker_faults) == (["red"], 0)
        assert before <= set(processes())


def request_for(model, backend=CPU):
    return LoadRequest.for_current_files(Descriptor(str(model)), backend)


def load_fields(model):
    return json.loads(LoadMessage(request_for(model), "", CODE_CHECKSUM).encode())


def open_socket():
    return connect("cpu", child_environment())[0]


def open_connection():
    return closing(Connection("cpu", child_environment()))


def assert_cut_off(message, pixel_bytes=0):
    """Check that the worker ends a connection that starts with these bytes, or with these fields and a buffer."""
    with open_socket() as connection:
        if isinstance(message, bytes):
            connection.send(message)
        else:
            with create_buffer_file(MODEL_INFO_FORMAT, pixel_bytes) as file:
                send(connection, json.dumps(message).encode(), [file.fileno()])
        connection.settimeout(10)
        assert connection.recv(100) == b""


def damaged_packet(fields, seed):
    text = json.dumps(fields)
    if seed % 4:
        return json.dumps(damaged_fields(json.loads(text), seed)).encode()
    # An empty packet would read as the end of the connection.
    return damaged_bytes(text.encode(), seed) or b" "


def test_nonsense_ends_only_its_own_connection(bystander, spotter):
    good = load_fields(spotter)
    for message in [b"\x80\x04 not json", b"[]", b"[" * 60000, b'{"descriptor": 1}', {"descriptor": None}, {}]:
        assert_cut_off(message)
    for change in [
        {"cpu_threads": 10**6},
        {"backend": "cudnn-int3"},
        {"descriptor": {**good["descriptor"], "weights": 0}},
        {"file_stamp": []},
    ]:
        assert_cut_off(good | change)
    assert_cut_off(good, pixel_bytes=1 << 40)


def test_a_nonsensical_frame_ends_only_its_own_connection(bystander, spotter):
    for change in [
        {"size": [4000, 4000]},
        {"size": [-1, 5]},
        {"size": [2.5, 3]},
        {"layout": "smell"},
        {"params": {**vars(PARAMS), "score_thresh": float("nan")}},
        {"params": {**vars(PARAMS), "max_detections": 10**9}},
        {"params": {**vars(PARAMS), "classes": [10**30]}},
        {"params": {**vars(PARAMS), "tile_size": 1}},
    ]:
        with open_connection() as connection:
            connection.load(request_for(spotter), "")
            connection.submit(Frame(RED, "bgr8"), PARAMS)
            assert len(connection.collect()) == 1
            send(connection._socket, json.dumps(FRAME_FIELDS | change).encode())
            with pytest.raises(DetectorError, match="closed the connection"):
                connection.collect()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["load", "frame"])
def test_a_damaged_request_is_answered_or_ends_only_its_own_connection(bystander, spotter, kind):
    request = request_for(spotter)
    fields = load_fields(spotter) if kind == "load" else FRAME_FIELDS
    before = peak_memory(worker_of("cpu"))

    def ask(seed):
        with open_connection() as connection:
            if kind == "frame":
                connection.load(request, "")
            with connection._replace_buffer(RED.nbytes) as file:
                socket.send_fds(connection._socket, [damaged_packet(fields, seed)], [file.fileno()])
            connection._receive_answer()

    # It keeps the model loaded between the others.
    with open_connection() as keeper:
        keeper.load(request, "")
        assert_withstands(ask, 150)
    assert peak_memory(worker_of("cpu")) < before + (100 << 20)


def test_a_damaged_reply_is_a_fault_of_the_worker(monkeypatch):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    monkeypatch.setattr("jsk_dl_perception.worker.client.connection.connect", lambda *_: (ours, None))
    replies = [{"count": 1}, json.loads(encode_error(BackendError("no"))), {"count": 0, "more": [1]}]

    def ask(seed):
        connection.submit(Frame(RED, "bgr8"), PARAMS)
        theirs.recv(1 << 16)
        theirs.send(damaged_packet(replies[seed % 3], seed))
        result = connection.collect()
        assert (result.rows.ndim, result.rows.dtype) == (1, result_dtype({}))

    with theirs, open_connection() as connection:
        connection._answer_format = AnswerFormat.of_detections({})
        connection._replace_buffer(RED.nbytes).close()
        assert_withstands(ask, 300)


def test_a_model_that_is_a_pipe_holds_up_no_loading(bystander, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    request = LoadRequest(Descriptor(str(tmp_path / "pipe.onnx")), CPU, cpu_threads=1, file_stamp="")
    with open_connection() as connection, pytest.raises(DetectorError, match="must be ordinary files"):
        connection.load(request, "")


def test_the_cpus_worker_starts_no_engine_of_another_device(bystander, spotter):
    with open_connection() as connection, pytest.raises(DetectorError, match="does not run cuda-fp32"):
        connection.load(request_for(spotter, backend_named("cuda-fp32")), "")


def test_a_client_that_never_reads_or_never_speaks(bystander, spotter):
    with open_socket(), open_connection() as connection:
        connection.load(request_for(spotter), "")
        for _ in range(600):
            connection.submit(Frame(RED, "bgr8"), PARAMS)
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
            connections.append(open_socket())
    try:
        assert len(connections) > 500 and bystander.detect(RED).labels == ["red"]
    finally:
        for connection in connections:
            connection.close()
