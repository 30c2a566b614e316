from jsk_dl_perception.worker.scheduler import Scheduler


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
    assert [scheduler.take(), *scheduler.take_along(str.isalnum, 4)] == ["a1", "a2", "b2", "d1", "a3"]
    assert [scheduler.take() for _ in range(3)] == ["b1?", "c1?", "d2"] and not scheduler
