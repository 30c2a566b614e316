import signal
from contextlib import closing
from itertools import islice

import numpy as np
import psutil
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.training.data.augmentation import Augmentation, ssd_colours, ssd_window
from jsk_dl_perception.training.data.batches import Batches
from jsk_dl_perception.training.data.dataset import read_dataset
from jsk_dl_perception.training.data.loaders import stream
from support import shapes
from support.training import recipe

SIZES = [(64, 48), (32, 24), (96, 72)]


@pytest.fixture
def batches(tmp_path):
    examples = read_dataset(recipe(shapes.write(tmp_path))).train
    return Batches(examples, Augmentation(ssd_window, ssd_colours, (9,) * 3, True), SIZES, seed=1, batch_size=3)


def loaders():
    return [each for each in psutil.Process().children() if "data.loaders" in " ".join(each.cmdline())]


def test_batches_are_the_same_from_any_start_and_any_process(batches):
    whole = list(islice(stream(batches, 0, loaders=0), 30))
    with closing(stream(batches, 15, loaders=2)) as later:
        rest = list(islice(later, 25))
        assert len(loaders()) == 2
    assert not loaders()
    assert [batch.size for batch in whole[:3]] == [(96, 72), (64, 48), (32, 24)]
    assert {batch.size for batch in rest} == set(SIZES) and len({batch.pixels.tobytes() for batch in whole}) == 30
    for ours, theirs in zip(whole[5:], rest, strict=True):
        assert np.array_equal(ours.pixels, theirs.pixels) and all(map(np.array_equal, ours.objects, theirs.objects))


def test_a_loaders_trouble_reaches_the_trainer(batches):
    some = stream(batches, 0, loaders=1)
    next(some)
    loaders()[0].send_signal(signal.SIGKILL)
    with pytest.raises(ChildProcessError, match="a process that loads images ended by signal 9"):
        list(islice(some, 3))
    batches.examples[0].path.unlink()
    with pytest.raises(InputError, match=r"cannot read .*picture"):
        list(islice(stream(batches, 0, loaders=1), 3))
