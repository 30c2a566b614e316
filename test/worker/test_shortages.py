"""Running out of file descriptors or memory, in each of the three processes."""

import os
import resource
from contextlib import contextmanager
from itertools import count, islice

import numpy as np
import psutil
import pytest

from jsk_dl_perception import Detector, DetectorError
from support import spotter as spotters
from support.machine import processes, wait_for, worker_of
from support.memory_files import open_descriptors
from support.spotter import scene

RED = scene(("red", 0, 0))


@contextmanager
def limited(process, kind, limit):
    before = process.rlimit(kind)
    process.rlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process.pid, kind, before)


def with_spare_descriptors(process, spare):
    """Return a context in which the process can open only this many more files."""
    taken = {number for number in open_descriptors(process.pid) if os.path.lexists(f"/proc/{process.pid}/fd/{number}")}
    free = (number for number in count() if number not in taken)
    return limited(process, resource.RLIMIT_NOFILE, next(islice(free, spare, None)))


def process_of(role):
    return psutil.Process() if role == "client" else processes(role)[0]


def labels_of_a_stream(detector):
    return [found.labels for found in detector.detect_many([RED] * 3)]


@pytest.mark.parametrize(
    ("role", "named"), [("client", "this process"), ("supervisor", "supervisor"), ("server", "worker")]
)
def test_a_lack_of_descriptors_is_named_and_passes(spotter, role, named):
    with Detector(spotter, device="cpu"):
        worker = worker_of("cpu")
        process = process_of(role)
        idle_count = process.num_fds()
        # Each further descriptor takes the calls one step further.
        for spare in range(20):
            wait_for(lambda: process.num_fds() <= idle_count)
            with Detector(spotter, device="cpu") as detector:
                try:
                    with with_spare_descriptors(process, spare):
                        assert labels_of_a_stream(detector) == [["red"]] * 3
                    break
                except DetectorError as error:
                    assert f"{named} has run out of file descriptors" in str(error)
                assert (labels_of_a_stream(detector), detector.worker_faults) == ([["red"]] * 3, 0)
        assert 0 < spare < 19 and worker_of("cpu") == worker


@pytest.mark.extended
@pytest.mark.parametrize("role", ["client", "supervisor"])
def test_a_lack_of_descriptors_while_the_worker_is_replaced(spotter, role):
    with Detector(spotter, device="cpu") as detector, Detector(spotter, device="cpu"):
        process = process_of(role)
        worker = worker_of("cpu")
        detector.detect(RED)
        worker.kill()
        wait_for(lambda: not worker.is_running())
        with with_spare_descriptors(process, 0), pytest.raises(DetectorError, match="run out of file descriptors"):
            # The dead connection gives back what a new one takes, but not what a buffer or a worker needs.
            detector.detect(RED)
        assert detector.detect(RED).labels == ["red"]


@pytest.mark.extended
@pytest.mark.parametrize("role", ["client", "server"])
def test_a_new_detector_names_a_lack_of_descriptors(spotter, tmp_path, role):
    other = spotters.write(tmp_path / "other.onnx")
    with Detector(spotter, device="cpu"):
        process = process_of(role)
        idle_count = process.num_fds()
        for spare in range(20):
            wait_for(lambda: process.num_fds() <= idle_count)
            try:
                with with_spare_descriptors(process, spare):
                    Detector(other, device="cpu").close()
                break
            except DetectorError as error:
                assert "Too many open files" in str(error)
        assert 0 < spare < 19


@pytest.mark.parametrize("role", ["client", pytest.param("server", marks=pytest.mark.extended)])
def test_a_buffer_that_does_not_fit_fails_its_frame_alone(spotter, role):
    large = np.broadcast_to(np.uint8(0), (6000, 6000, 3))
    with Detector(spotter, device="cpu") as detector:
        detector.detect(RED)
        process = process_of(role)
        with limited(process, resource.RLIMIT_AS, process.memory_info().vms + (50 << 20)):
            with pytest.raises(DetectorError, match="has run out of memory"):
                detector.detect(large)
            assert detector.detect(RED).labels == ["red"]
        assert (len(detector.detect(large)), detector.worker_faults) == (0, 0)
