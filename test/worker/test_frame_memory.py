"""Frames that the worker reads where the caller has written them."""

import os
import socket
from array import array
from contextlib import closing

import numpy as np
import pytest

from jsk_dl_perception import Detector, DetectorError, InputError
from jsk_dl_perception.engines.backends import CPU
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker.client.connection import Connection
from jsk_dl_perception.worker.frame_memory import MAX_ARRAY_BYTES, FrameMemory, allocate_frame
from jsk_dl_perception.worker.messages import FrameRequest, LoadRequest, MemoryAction, MemoryHeader
from jsk_dl_perception.worker.protocol import send
from support.machine import wait_for, worker_of
from support.memory_files import memory_files, open_descriptors
from support.oracle import rows_of
from support.spotter import scene

SCENES = np.array([scene(("red", 16 * index, 16), ("blue", 64, 48), size=(128, 96)) for index in range(4)])
PARAMS = DetectionParams(score_thresh=0.25, nms_thresh=0.5, max_detections=10)


def shared_copy(detector, pixels):
    copy = detector.allocate_frame(pixels.shape)
    copy[:] = pixels
    return copy


def rows(results):
    return [rows_of(found).tolist() for found in results]


def mappings(worker):
    return sum("jsk_dl_array" in each.path for each in worker.memory_maps(grouped=False))


def has_copied(detector):
    connections = [each for candidate in detector._client._candidates for each in candidate.client._owners]
    return any(connection._buffer and connection._buffer.capacity for connection in connections)


def check_views(detector, other):
    ring = shared_copy(detector, SCENES)
    grey = shared_copy(detector, SCENES[1, ..., 2])
    unaligned = detector.allocate_frame(SCENES[0].size + 1)[1:].reshape(SCENES[0].shape)
    unaligned[:] = SCENES[3]
    through_buffer = np.frombuffer(memoryview(ring[2]), np.uint8).reshape(ring[2].shape)
    cases = [(pixels, {}) for pixels in (*ring, ring[1, 8:], ring.reshape(-1, 128, 3), unaligned, through_buffer)]
    cases += [(ring[1], {"encoding": "rgb8"}), (grey, {"encoding": "mono8"}), (ring[3], {"tile_size": 64})]
    cases += [(pixels, {"roi": [16, 8, 100, 72], "tile_size": size}) for pixels in ring[1:3] for size in (0, 48)]
    copied = [(ring[1, :, 8:], {}), (ring[1, ::-1], {}), (ring[1, ..., ::-1], {}), (grey, {"encoding": "bayer_rggb8"})]
    for index, (pixels, settings) in enumerate(cases + copied):
        found = detector.detect(pixels, score_thresh=0.001, **settings)
        assert len(found) and rows([found]) == rows([other.detect(pixels.copy(), score_thresh=0.001, **settings)])
        assert has_copied(detector) == (index >= len(cases))


def check_streams(detector, other):
    expected = rows(other.detect_many(SCENES))
    pixels = detector.allocate_frame(SCENES[0].shape)

    def camera():
        for each in SCENES:
            pixels[:] = each
            yield pixels
            pixels[:] = 0

    assert rows(detector.detect_many(camera())) == expected
    ring = shared_copy(detector, SCENES)
    assert rows(detector.detect_many(ring)) == expected
    jobs = [(Frame(each, "bgr8"), detector.detection_params(detector.settings)) for each in ring] * 5
    assert rows(detector.detect_frames(jobs, in_flight=8)) == expected * 5


def check_lifetime(detector, other, worker):
    wait_for(lambda: not mappings(worker))
    descriptors = (len(open_descriptors()), worker.num_fds())
    ring = shared_copy(detector, SCENES)
    expected = rows(other.detect_many(ring))
    assert rows(detector.detect_many(ring)) == expected and mappings(worker) == 1
    view = ring[1]
    del ring
    assert rows([detector.detect(view)]) == expected[1:2]
    del view
    wait_for(lambda: not mappings(worker))
    assert not memory_files("jsk_dl_array") and (len(open_descriptors()), worker.num_fds()) <= descriptors

    pixels = shared_copy(detector, SCENES[2])
    detector.detect(pixels)
    detector.close()
    wait_for(lambda: not mappings(worker))
    assert rows([other.detect(pixels)]) == expected[2:3]


def test_shared_frames_give_the_results_of_copies_and_are_mapped_once_while_they_live(spotter, on_device):
    with Detector(spotter, **on_device) as detector, Detector(spotter, **on_device) as other:
        check_views(detector, other)
        check_streams(detector, other)
        check_lifetime(detector, other, worker_of(detector.device))


@pytest.mark.extended
def test_a_shared_frame_outlasts_a_fault_and_a_step_down_to_the_cpu(saboteur, spotter):
    with Detector(spotter) as detector:
        pixels = shared_copy(detector, SCENES[1])
        expected = detector.detect(pixels).boxes.tolist()
        saboteur.inject("crash", once=True)
        assert (detector.detect(pixels).boxes.tolist(), detector.worker_faults) == (expected, 1)
        saboteur.inject("nan")
        assert (detector.detect(pixels).boxes.tolist(), detector.device) == (expected, "cpu")
        assert len(expected) == 2 and not has_copied(detector)


def check_fork(detector):
    pixels = shared_copy(detector, SCENES[0])
    detector.detect(pixels)
    expected = rows([detector.detect(SCENES[1])])
    child = os.fork()
    if not child:
        try:
            pixels[:] = SCENES[1]
            is_right = rows([detector.detect(pixels)]) == expected
            del pixels
            os._exit(not is_right)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert rows([detector.detect(pixels)]) == expected and mappings(worker_of("cpu")) == 1


def check_bad_requests(request):
    memory = FrameMemory(SCENES[0].size)
    whole = FrameRequest((128, 96), "bgr8", PARAMS)
    with open(os.memfd_create("unsealed"), "r+b") as unsealed, open(__file__) as ordinary:
        unsealed.truncate(SCENES[0].size)
        too_large = FrameMemory(MAX_ARRAY_BYTES + 1)
        cases = [(descriptor, 0, whole) for descriptor in (unsealed.fileno(), ordinary.fileno(), too_large.descriptor)]
        cases += [(memory.descriptor, offset, whole) for offset in (1, 2**64 - 1)]
        cases += [(memory.descriptor, 0, whole._replace(margins=each)) for each in [(1, 0), (-1, 0), (0.5, -0.5)]]
        for descriptor, offset, frame_request in cases:
            with closing(Connection("cpu", child_environment())) as connection:
                connection.load(request, "")
                connection.submit(Frame(SCENES[0], "bgr8"), PARAMS)
                connection.collect()
                send(connection._socket, MemoryHeader(MemoryAction.MAP, 1).encode(), [descriptor])
                connection._send(MemoryHeader(MemoryAction.READ, 1, offset).encode() + frame_request.encode(), [])
                with pytest.raises(DetectorError, match="was lost"):
                    connection.collect()


def check_full_worker(detector, request):
    worker = worker_of("cpu")
    with closing(Connection("cpu", child_environment())) as greedy:
        greedy.load(request, "")
        descriptors = worker.num_fds()
        memory = FrameMemory(1)
        for key in range(1100):
            greedy._socket.sendmsg(
                [MemoryHeader(MemoryAction.MAP, key).encode()],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [memory.descriptor]))],
            )
        greedy.submit(Frame(SCENES[0], "bgr8"), PARAMS)
        greedy.collect()
        assert mappings(worker) == 1024 and worker.num_fds() <= descriptors + 1
        assert rows(detector.detect_many(shared_copy(detector, SCENES))) == rows(detector.detect_many(SCENES))
    wait_for(lambda: not mappings(worker))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_a_bad_request_and_a_greedy_client_disturb_nobody(spotter):
    with Detector(spotter, device="cpu") as detector:
        request = LoadRequest.for_current_files(Descriptor(str(spotter)), CPU)
        check_fork(detector)
        check_bad_requests(request)
        check_full_worker(detector, request)
        arrays = [shared_copy(detector, SCENES[1, :32, :32]) for _ in range(140)]
        assert [len(detector.detect(each)) for each in arrays] == [len(detector.detect(arrays[0].copy()))] * 140
        assert mappings(worker_of("cpu")) == 128
        arrays.clear()
        wait_for(lambda: not mappings(worker_of("cpu")))
        assert detector.worker_faults == 0


@pytest.mark.parametrize(
    "shape", [(), (0, 4, 3), (4, -1, 3), (4.0, 4), "720p", b"ab", None, (1,) * 5, [(4, 4)], (2**40, 2**40), 2**30 + 1]
)
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(InputError, match="shape"):
        allocate_frame(shape)
