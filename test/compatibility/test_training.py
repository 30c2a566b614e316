"""Training resumes the release's checkpoints, and writes the released files."""

import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from compatibility.released import NAMES, STORED, assert_includes, stored, write_images
from safetensors.numpy import load_file

from jsk_dl_perception import Detector

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs the train extra: run scripts/test --train")

# Another processor or build of OpenCV rounds differently.
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def folder(workspace):
    write_images(workspace.folder / "data", workspace.folder / "data.json", count=10, suffix=".bmp")
    return workspace.folder


@pytest.fixture(scope="module")
def resumed(workspace, folder):
    """The stored run, extended from two epochs to four. All other settings come from its checkpoint."""
    shutil.copytree(STORED / "checkpoints", folder / "run/checkpoints")
    return workspace.json("train data --labels data.json -o run --resume --max-epoch 4")


def test_a_resumed_run_has_the_released_result(workspace, resumed):
    assert_includes(resumed, stored("outputs/train_resumed.json"), tolerance=TOLERANCE)
    assert workspace.read("run/result.json") == resumed


def test_a_resumed_run_ends_with_the_released_weights(folder, resumed):
    """This fails if the optimiser's state is not restored."""
    written = np.fromfile(folder / "run/model.weights", np.uint8)
    released = np.fromfile(STORED / "outputs/resumed.weights", np.uint8)
    np.testing.assert_array_equal(written[:12], released[:12])
    np.testing.assert_allclose(written[20:].view("<f4"), released[20:].view("<f4"), rtol=TOLERANCE, atol=1e-3)


def test_a_new_run_starts_from_a_checkpoint_and_writes_the_released_files(workspace, folder):
    shutil.copy(STORED / "tiny.cfg", folder)
    shutil.copy(STORED / "checkpoints/best.safetensors", folder)
    sets = "data --labels data.json --test images --test-labels labels.json"
    flags = "--max-epoch 2 --checkpoint-every 1 --device cpu --cpu-threads 1"
    result = workspace.json(f"train {sets} -o new --model tiny.cfg --weights best.safetensors {flags}")

    assert_includes(result, stored("outputs/train_new.json"), tolerance=TOLERANCE)
    for name in ("result.json", "model.cfg", "preview.jpg", "progress.png", "label_check.txt"):
        assert (folder / "new" / name).stat().st_size
    for name in ("last", "best", "step_000001"):
        assert load_file(folder / f"new/checkpoints/{name}.safetensors")
    assert tuple((folder / "new/model.names").read_text().splitlines()) == NAMES
    with Detector(folder / "new/model.yaml", device="cpu") as described:
        assert described.label_names == NAMES
        with Detector(folder / "new/model.onnx", device="cpu") as exported:
            assert exported.label_names == NAMES


def test_a_folder_that_holds_a_run_is_status_2(workspace, folder):
    shutil.copytree(STORED / "checkpoints", folder / "taken/checkpoints")
    refused = workspace.script("train_ssd.py", "--train-dataset-dir data --out-dir taken --gpu -1", status=2)
    assert "--resume" in refused.stderr
