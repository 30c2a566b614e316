from importlib.util import find_spec

import pytest

from support.eval_fixtures import cache, lasting_worker, model  # noqa: F401

collect_ignore_glob = [] if find_spec("rosbags") else ["*"]

# The fixtures import `support.bags` themselves, since this file is also loaded where rosbags is not installed.


@pytest.fixture
def labelled_bag(tmp_path):
    """A bag of five labelled frames, four of whose five objects can be found."""
    from support import bags

    absent = (bags.GROUND_TRUTH, bags.stamp(4), bags.boxes(bags.stamp(4), ("red", bags.square(30))))
    return bags.mcap_file(tmp_path / "run", [*bags.frames(range(5)), *bags.ground_truth(range(4)), absent])


@pytest.fixture
def write_fleet(tmp_path):
    """A function that writes a folder of labelled bags. Bag n has n wrongly labelled frames, so no two are alike."""
    from support import bags

    def write(count, length):
        folder = tmp_path / "fleet"
        for number in range(count):
            wrong = [
                (bags.GROUND_TRUTH, 1, bags.boxes(bags.stamp(at), ("red", bags.square(40)))) for at in range(number)
            ]
            right = bags.ground_truth(range(number, length))
            bags.mcap_file(folder / f"robot{number}/run", bags.frames(range(length)) + wrong + right)
        return folder

    return write
