from jsk_dl_perception.worker.faults import FaultCounter, back_off


def test_the_third_fault_blocks_a_task_and_each_later_one_doubles_the_wait():
    faults = FaultCounter()
    until = []
    faults.record("other", "why", 0)
    for now in (0, 10, 20, 40, 80):
        faults.record("model", "why", now)
        until.append({task: block.until for task, block in faults.blocklist(now).items()})
    assert until == [{}, {}, {"model": 35}, {"model": 70}, {"model": 140}]
    assert faults.blocklist(140) == {}
    assert back_off(10_000) == 3600


def test_faults_far_apart_are_forgotten():
    faults = FaultCounter()
    for now in range(0, 7000, 700):
        faults.record("model", "why", now)
        assert faults.blocklist(now) == {}
