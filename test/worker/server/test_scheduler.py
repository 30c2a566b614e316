"""The order in which the worker serves its clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from jsk_dl_perception import Detector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import ProcessorSettings
from jsk_dl_perception.worker.server.scheduler import Scheduler
from support import spotter as spotters


def test_clients_take_turns_and_each_keeps_its_order():
    scheduler = Scheduler()
    for job in ("a1", "a2", "a3", "a4"):
        scheduler.add("a", job)
    served = [scheduler.take()]
    for job in ("b1", "b2", "c1"):
        scheduler.add(job[0], job)
    while scheduler:
        served.append(scheduler.take())
    assert served == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


def test_a_batch_is_filled_from_every_client_and_leaves_the_others_their_turn():
    scheduler = Scheduler()
    for job in ("a1", "a2", "a3", "b1?", "b2", "c1?", "d1", "d2"):
        scheduler.add(job[0], job)
    assert [scheduler.take(), *scheduler.take_matching(str.isalnum, 4)] == ["a1", "a2", "b2", "d1", "a3"]
    assert [scheduler.take() for _ in range(3)] == ["b1?", "c1?", "d2"] and not scheduler


def test_a_higher_priority_goes_first_and_a_lower_one_is_not_starved():
    scheduler = Scheduler()
    priorities = {"low": -1, "plain": 0, "high": 3}
    for client, priority in priorities.items():
        for _ in range(99):
            scheduler.add(client, client, priority)
    served = [scheduler.take() for _ in range(90)]
    assert served[:3] == ["high"] * 3 and served.count("high") > 50 > served.count("plain") > served.count("low")
    assert all("low" in served[start : start + 7] for start in range(83))
    assert scheduler.take_matching(bool, 2) == ["high", "plain"]


def test_a_nodes_priority_decides_its_share_of_a_busy_worker(tmp_path):
    model = spotters.write(tmp_path / "busy.onnx", busywork=4)
    priorities = (10, 10, 10, -10)
    served = []
    settings = ProcessorSettings(model=str(model), device="cpu")

    def run(detector, priority):
        processor = FrameProcessor(detector, settings, priority=priority)
        while len(served) < 64:
            processor.process(TimedFrame(Frame(spotters.scene(), "bgr8")))
            served.append(priority)

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        detectors = [stack.enter_context(Detector.from_settings(settings)) for _ in priorities]
        list(pool.map(run, detectors, priorities))
    # Taking turns, it would have 16.
    assert 1 <= served[:64].count(-10) <= 9
