import mmap

from jsk_dl_perception.worker.faults import (
    LOADING_THREAD,
    PAGE_BYTES,
    SERVING_THREAD,
    Heartbeat,
    Watchdog,
    shorten_task,
)


def test_a_long_load_is_no_hang_of_the_serving_thread():
    page = mmap.mmap(-1, PAGE_BYTES)
    watchdog = Watchdog(page)
    serving = Heartbeat(page, SERVING_THREAD)
    loading = Heartbeat(page, LOADING_THREAD)
    assert watchdog.suspected_tasks() == ["starting up"]
    serving.idle()
    loading.begin("large", 600)
    assert [watchdog.overrun_limit(seconds) for seconds in (1, 100)] == [0, 0]
    assert watchdog.suspected_tasks() == ["large"]
    serving.begin("small", 3)
    assert [watchdog.overrun_limit(seconds) for seconds in (1, 20)] == [0, 0]
    assert watchdog.suspected_tasks() == ["small", "large"]
    loading.idle()
    assert [watchdog.overrun_limit(seconds) for seconds in (1, 2, 2)] == [0, 0, 3]
    serving.idle()
    assert watchdog.suspected_tasks() == ["small"]


def test_a_long_task_comes_back_as_it_was_written():
    page = mmap.mmap(-1, PAGE_BYTES)
    watchdog = Watchdog(page)
    task = shorten_task(f"running /{'猫' * 300}/\udcff.onnx on cudnn-fp16")
    Heartbeat(page, LOADING_THREAD).begin(task, 1)
    assert watchdog.suspected_tasks() == [task]
    assert task.endswith(".onnx on cudnn-fp16")
