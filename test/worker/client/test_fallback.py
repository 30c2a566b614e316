"""Falling back to a lower back end and returning to a better one, with real processes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from jsk_dl_perception import Detector, DetectorError
from support.machine import processes, shared, wait_for, worker_of
from support.spotter import scene

RED = scene(("red", 40, 80))


def detects_correctly(detector):
    found = detector.detect(RED)
    return (found.labels, found.boxes.tolist()) == (["red"], [[40, 80, 80, 120]])


def outcome(detector):
    """Run a frame, and return the name of the back end that has answered it, or `lost`."""
    with suppress(DetectorError):
        assert detects_correctly(detector)
        return detector.rung
    return "lost"


def outcomes_until(detector, backend, seconds=30):
    """Run frames until this back end answers one, and return the set of their outcomes."""
    seen = set()

    def reached():
        seen.add(outcome(detector))
        return backend in seen

    wait_for(reached, seconds)
    return seen


def test_the_settings_choose_the_first_backend(saboteur, spotter, warned):
    for settings, backend, reason in [
        ({}, "cudnn-fp16", "it is the best for this GPU"),
        ({"precision": "fp32"}, "cudnn-fp32", "precision is fp32"),
        ({"use_cudnn": False}, "cuda-fp16", "use_cudnn is false"),
        ({"use_cudnn": False, "precision": "fp32"}, "cuda-fp32", "use_cudnn is false"),
        ({"device": "cpu"}, "cpu", "device is cpu"),
    ]:
        with Detector(spotter, **settings) as detector:
            assert (outcome(detector), detector.rung_reason, detector.stepped_down) == (backend, reason, False)
    assert warned() == []


@pytest.mark.parametrize(
    ("fault", "failing", "when", "backend", "reason"),
    [
        ("error", "cudnn-fp16", "test", "cudnn-fp32", "failed on cudnn-fp16: CUDNN_STATUS_EXECUTION_FAILED"),
        ("nonsense", "cudnn", "test", "cuda-fp32", "failed on cudnn-fp32: it differs from the CPU's by"),
        ("nan", "", "load", "cpu", "the model failed on cuda-fp32: the model's output is not finite"),
        ("illegal address", "cudnn-fp16", "load", "cudnn-fp32", "illegal memory access"),
        ("memory", "cudnn-fp16", "load", "cpu", "for lack of memory"),
    ],
)
def test_a_start_falls_back_to_the_first_backend_that_works(
    saboteur, spotter, warned, fault, failing, when, backend, reason
):
    saboteur.inject(fault, failing, when)
    with Detector(spotter) as detector:
        assert (outcome(detector), detector.stepped_down) == (backend, True)
    assert reason in detector.rung_reason and detector.rung_reason in warned()[0]
    assert detector.fallback_reason == (detector.rung_reason if backend == "cpu" else None)


@pytest.mark.extended
def test_a_self_test_that_hangs_is_tried_once(saboteur, spotter, monkeypatch):
    monkeypatch.setenv("JSK_DL_TIMEOUT_SCALE", "0.1")
    saboteur.inject("hang", "cudnn-fp16", "test")
    with Detector(spotter) as detector:
        assert detector.rung == "cudnn-fp32"
    assert detector.rung_reason.startswith("the cuda:0 worker hung for 6 s while testing cudnn-fp16")


@pytest.mark.parametrize(("fault", "cause"), [("illegal address", "illegal memory access"), ("hang", "hung for")])
def test_one_fault_costs_no_frame_and_no_backend(saboteur, spotter, warned, fault, cause):
    with Detector(spotter) as detector, Detector(spotter, precision="fp32") as other:
        old = worker_of("cuda:0")
        saboteur.inject(fault, once=True)
        assert (outcome(detector), outcome(other)) == ("cudnn-fp16", "cudnn-fp32")
        assert worker_of("cuda:0") != old and (detector.worker_faults, other.worker_faults) == (1, 1)
    assert cause in warned()[0] and "spotter.onnx on cudnn-fp16" in warned()[0]


def test_nan_moves_frames_in_flight_to_the_next_backend(saboteur, spotter):
    def left_edges(_):
        frames = (scene(("red", column * 40, 0)) for column in range(8))
        return [found.boxes[0, 0] for found in detector.detect_many(frames)]

    with Detector(spotter) as detector, ThreadPoolExecutor(4) as pool:
        saboteur.inject("nan", "cudnn-fp16")
        assert list(pool.map(left_edges, range(4))) == [list(range(0, 320, 40))] * 4
        assert (detector.rung, detector.precision, detector.worker_faults) == ("cudnn-fp32", "fp32", 0)


def test_on_the_last_backend_a_bad_frame_costs_only_itself(saboteur, spotter):
    with Detector(spotter, cpu_fallback=False) as detector:
        saboteur.inject("nan")
        with pytest.raises(DetectorError, match="not finite"):
            detector.detect(RED)
        saboteur.clear()
        assert outcome(detector) == "cuda-fp32"


def test_answers_that_turn_to_nonsense_replace_the_worker(saboteur, spotter, warned):
    with Detector(spotter) as detector:
        saboteur.inject("nonsense", "cudnn-fp16")
        wait_for(lambda: detector.detect(RED) and detector.worker_faults)
        saboteur.clear()
        assert detects_correctly(detector)
    assert "answer to a test frame has changed" in warned()[0]


@pytest.mark.extended
def test_repeated_faults_end_on_the_cpu_and_the_gpu_is_tried_again(saboteur, spotter, monkeypatch):
    saboteur.shorten_waits(monkeypatch, 8)
    with Detector(spotter, precision="fp32") as detector:
        saboteur.inject("crash", "cudnn")
        assert [outcome(detector) for _ in range(2)] == ["lost", "cuda-fp32"]
        assert "3 faults" in detector.rung_reason and "signal 6" in detector.rung_reason
        saboteur.inject("crash")
        wait_for(lambda: outcome(detector) == "cpu", 60)
        assert detector.fallback_reason
        saboteur.clear()
        assert "lost" not in outcomes_until(detector, "cudnn-fp32", 90)
        assert (detector.stepped_down, detector.fallback_reason) == (False, None)
        wait_for(lambda: len(processes("server")) == 1)


@pytest.mark.extended
def test_without_the_fallback_frames_fail_until_the_gpu_is_back(saboteur, spotter, monkeypatch):
    saboteur.shorten_waits(monkeypatch, 3)
    with Detector(spotter, use_cudnn=False, precision="fp32", cpu_fallback=False) as detector:
        saboteur.inject("crash")
        assert [outcome(detector) for _ in range(2)] == ["lost"] * 2
        with pytest.raises(DetectorError, match=r"3 faults.*cpu_fallback is false"):
            detector.detect(RED)
        assert not any("cpu" in process.cmdline() for process in processes("server"))
        saboteur.clear()
        wait_for(lambda: outcome(detector) == "cuda-fp32")


def test_a_model_that_crashes_the_worker_makes_no_other_fall_back(saboteur, spotter):
    crashing = shared("models/onnx/ultraface_rfb320.onnx")
    with Detector(spotter) as innocent, ThreadPoolExecutor(1) as pool:
        saboteur.inject("crash", "cudnn-fp16", "load", classes=1)
        loading = pool.submit(Detector, crashing)
        while not loading.done():
            assert outcome(innocent) in ("cudnn-fp16", "lost")
            time.sleep(0.1)
        with loading.result() as first:
            assert outcome(innocent) == "cudnn-fp16"
            worker = worker_of("cuda:0")
            # The supervisor remembers, so a second user of the model does not crash the worker again.
            with Detector(crashing) as second:
                assert first.rung == second.rung == "cudnn-fp32" and worker_of("cuda:0") == worker


def test_a_start_on_the_cpu_moves_to_the_gpu_when_that_is_free(saboteur, spotter, monkeypatch):
    saboteur.shorten_waits(monkeypatch, 1)
    saboteur.inject("memory", when="load", once=True)
    with Detector(spotter) as detector:
        seen = {detector.rung}
        seen |= outcomes_until(detector, "cudnn-fp16")
    assert seen == {"cpu", "cudnn-fp16"}
