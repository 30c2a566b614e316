import mmap

from jsk_dl_perception.worker.faults import Faults, back_off
from jsk_dl_perception.worker.watchdog import LOADING, PAGE_BYTES, SERVING, Activity, Watchdog, clipped


def test_the_third_fault_bars_a_subject_and_each_later_one_doubles_the_wait():
    faults = Faults()
    until = []
    faults.record("other", "why", 0)
    for now in (0, 10, 20, 40, 80):
        faults.record("model", "why", now)
        until.append({subject: end for subject, (end, _) in faults.bars(now).items()})
    assert until == [{}, {}, {"model": 35}, {"model": 70}, {"model": 140}]
    assert faults.bars(140) == {} and back_off(10_000) == 3600


def test_faults_far_apart_are_forgotten():
    faults = Faults()
    for now in range(0, 7000, 700):
        faults.record("model", "why", now)
        assert faults.bars(now) == {}


def test_a_long_load_is_no_hang_of_the_serving_thread():
    page = mmap.mmap(-1, PAGE_BYTES)
    watchdog = Watchdog(page)
    serving = Activity(page, SERVING)
    loading = Activity(page, LOADING)
    assert watchdog.suspects() == ["starting up"]
    serving.rest()
    loading.begin("large", 600)
    assert [watchdog.overdue(seconds) for seconds in (1, 100)] == [0, 0] and watchdog.suspects() == ["large"]
    serving.begin("small", 3)
    assert [watchdog.overdue(seconds) for seconds in (1, 20)] == [0, 0] and watchdog.suspects() == ["small", "large"]
    loading.rest()
    assert [watchdog.overdue(seconds) for seconds in (1, 2, 2)] == [0, 0, 3]
    serving.rest()
    assert watchdog.suspects() == ["small"]


def test_a_long_subject_comes_back_as_it_was_written():
    page = mmap.mmap(-1, PAGE_BYTES)
    watchdog = Watchdog(page)
    subject = clipped(f"running /{'猫' * 300}/\udcff.onnx on cudnn-fp16")
    Activity(page, LOADING).begin(subject, 1)
    assert watchdog.suspects() == [subject] and subject.endswith(".onnx on cudnn-fp16")
