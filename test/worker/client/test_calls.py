"""Calls that are interrupted, abandoned or very many."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from jsk_dl_perception import Detector
from support.machine import wait_for, worker_of
from support.memory_files import memory_files, open_descriptors
from support.spotter import scene


def red_at(column):
    return scene(("red", 8 * column, 0), size=(64, 64))


def column_of(found):
    return found.boxes[0, 0] / 8


def interrupt_at(step, call):
    """Raise KeyboardInterrupt at one of the steps at which Python handles signals. Return whether there was one."""
    steps = count()

    def interrupt(frame, event, _):
        # The standard library's own steps are left out, since most of them are in finalizers, which swallow it.
        if event in ("call", "c_return") and "/jsk_dl_perception/" in frame.f_code.co_filename and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def assert_holds_no_more(descriptors, buffers):
    assert len(memory_files("jsk_dl_frame")) <= buffers
    # A library's own thread may have some open for a moment.
    wait_for(lambda: len(open_descriptors()) <= descriptors, 5)


@pytest.fixture
def no_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("method", ["detect", pytest.param("detect_many", marks=pytest.mark.extended)])
def test_an_interrupt_at_any_step_leaks_nothing(spotter, no_garbage_collection, method):
    def call():
        return list(detector.detect_many([red_at(1)] * 3)) if method == "detect_many" else detector.detect(red_at(1))

    def use_two_connections():
        assert [column_of(found) for found in detector.detect_many([red_at(3), red_at(4)])] == [3, 4]

    # The other detector spares the test a load after each interrupt.
    with Detector(spotter, device="cpu"), Detector(spotter, device="cpu") as detector:
        use_two_connections()
        before = (len(open_descriptors()), len(memory_files("jsk_dl_frame")))
        worker = worker_of("cpu")
        workers_descriptors = worker.num_fds()
        for step in count():
            # Without its idle connections, the call also has to connect and to make its buffers.
            detector._client._candidates[0].client._discard_all(owner=None)
            if not interrupt_at(step, call):
                break
            use_two_connections()
            assert_holds_no_more(*before)
        assert step > 100 and detector.worker_faults == 0
        wait_for(lambda: worker.num_fds() <= workers_descriptors)


def test_a_kept_exception_from_the_frames_keeps_no_buffer(spotter, no_garbage_collection):
    def frames(error):
        yield from map(red_at, range(3))
        raise error

    with Detector(spotter, device="cpu") as detector:
        kept = []
        list(detector.detect_many(map(red_at, range(3))))
        before = (len(open_descriptors()), len(memory_files("jsk_dl_frame")))
        for error in [KeyboardInterrupt, SystemExit, RuntimeError] * 2:
            with pytest.raises(error) as caught:
                list(detector.detect_many(frames(error)))
            kept.append(caught)
            assert_holds_no_more(*before)


@pytest.mark.extended
def test_the_callers_own_timeout_is_no_fault_of_the_worker(spotter):
    def give_up(*_):
        raise TimeoutError

    with Detector(spotter, device="cpu") as detector:
        worker = worker_of("cpu")
        previous = signal.signal(signal.SIGUSR1, give_up)
        worker.suspend()
        try:
            threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
            with pytest.raises(TimeoutError):
                detector.detect(red_at(1))
        finally:
            signal.signal(signal.SIGUSR1, previous)
            worker.resume()
        assert (column_of(detector.detect(red_at(2))), detector.worker_faults) == (2, 0)


def test_800_threads_wait_their_turn(spotter, on_device):
    start = threading.Barrier(800)

    def ask(index):
        frame = red_at(index % 8)
        start.wait()
        results = detector.detect_many([frame] * 2) if index % 3 == 0 else [detector.detect(frame)]
        return set(map(column_of, results))

    with Detector(spotter, **on_device) as detector, ThreadPoolExecutor(800) as pool:
        before = len(open_descriptors())
        assert list(pool.map(ask, range(800))) == [{index % 8} for index in range(800)]
        assert detector.worker_faults == 0 and len(open_descriptors()) <= before + 64


def test_suspended_streams_hold_up_no_other_call(spotter):
    with Detector(spotter, device="cpu") as detector:
        streams = [detector.detect_many(map(red_at, range(3))) for _ in range(50)]
        for column, results in enumerate(zip(*streams, strict=True)):
            assert {*map(column_of, results), column_of(detector.detect(red_at(column)))} == {column}
        assert column == 2
        streams = [detector.detect_many(map(red_at, range(3)))]
        next(streams[0])
        # As when the garbage collector finds an abandoned stream in the middle of another call.
        with detector._client._candidates[0].client._lock:
            streams.clear()
        assert column_of(detector.detect(red_at(5))) == 5
