"""The mailbox between the executor's thread and the detection thread."""

import time
from concurrent.futures import ThreadPoolExecutor

from jsk_dl_perception.ros.detector.mailbox import Mailbox


def test_the_newest_item_wins():
    mailbox = Mailbox(0)
    assert [mailbox.put(item) for item in "abc"] == [False, True, True]
    assert mailbox.take() == "c"


def test_an_item_waits_for_the_rate_until_that_is_lifted():
    mailbox = Mailbox(1e-9)
    mailbox.put("a")
    assert mailbox.take() == "a"
    with ThreadPoolExecutor(1) as pool:
        mailbox.put("b")
        taken = pool.submit(mailbox.take)
        time.sleep(0.1)
        mailbox.put("c")
        mailbox.set_max_rate(0)
        assert taken.result(10) == "c"
        taken = pool.submit(mailbox.take)
        mailbox.close()
        assert taken.result(10) is None
