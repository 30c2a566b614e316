import pytest

from support.eval_fixtures import lasting_worker, model  # noqa: F401
from support.machine import jsk_dl


@pytest.fixture
def detect(model):  # noqa: F811
    """A function that runs `jsk-dl detect` with the spotter, on a worker that these tests share."""
    return lambda *arguments: jsk_dl("detect", *model, *arguments)
