from itertools import count

import pytest

from jsk_dl_perception.worker.spinning import Spinner


def waits_that_poll(spinner, waits, answer):
    polled = set()
    for index in range(waits):
        spinner.wait(lambda index=index: polled.add(index) or answer)
    return sorted(polled)


@pytest.fixture
def tick(monkeypatch):
    """A function that sets how far the clock moves from one poll to the next."""
    return lambda seconds: monkeypatch.setattr(
        "jsk_dl_perception.worker.spinning.time.monotonic", count(0, seconds).__next__
    )


@pytest.mark.parametrize(("gap", "answer"), [(0.0001, None), (0.0005, "late")], ids=["in vain", "preempted"])
def test_spinning_that_does_not_pay_becomes_rare_and_resumes_when_it_does(tick, gap, answer):
    spinner = Spinner(0.001)
    tick(gap)
    assert waits_that_poll(spinner, 768, answer) == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 767]
    tick(0.0001)
    assert waits_that_poll(spinner, 300, "ready") == list(range(255, 300))
    assert spinner.wait(lambda: "ready") == "ready"
