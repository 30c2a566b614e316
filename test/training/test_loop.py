"""What stops a run, and how it goes on. These train in the test's own process."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import save_file

from jsk_dl_perception import DetectorError, InputError
from jsk_dl_perception.training.checkpoints import read_arrays, read_checkpoint
from jsk_dl_perception.training.data.dataset import read_dataset
from jsk_dl_perception.training.folder import RunFolder
from support import shapes
from support.training import assert_same_arrays, recipe, small_model

pytest.importorskip("torch", reason="needs the train extra: run scripts/test --train")
from jsk_dl_perception.training import loop, rungs
from jsk_dl_perception.training import trainer as learner
from jsk_dl_perception.training.loop import Training


@pytest.fixture
def brief(tmp_path):
    return recipe(shapes.write(tmp_path / "data"), **small_model(tmp_path, "yolo"), max_epoch=1, batch_size=2)


def training(settings, out, resume=False):
    return Training(settings, RunFolder(out), read_dataset(settings), rungs.CPU, resume, lambda _: None)


def test_a_nan_loss_names_the_learning_rate_and_spares_the_checkpoint(brief, tmp_path):
    with pytest.raises(DetectorError, match=r"after step \d+; lower --learning-rate from 1000 to 100, and go on"):
        training(replace(brief, learning_rate=1000, max_epoch=100), tmp_path).run()
    # Another rate and another batch size.
    resumed = training(replace(brief, batch_size=3), tmp_path, resume=True)
    resumed.run()
    assert resumed.journal.seen >= 8


def test_a_step_that_is_abandoned_changes_nothing(brief, tmp_path, monkeypatch):
    training(brief, tmp_path / "whole").run()
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    stopped = training(brief, tmp_path / "cut")
    attempt = learner.Trainer.attempt

    def interrupted(self, batch):
        loss = attempt(self, batch)
        if stopped.journal.step == 3:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(learner.Trainer, "attempt", interrupted)
        stopped.run()
    assert read_checkpoint(RunFolder(tmp_path / "cut").checkpoint("last")).journal.step == 3
    stopped._save_last()
    training(brief, tmp_path / "cut", resume=True).run()
    assert_same_arrays(*(RunFolder(tmp_path / name).checkpoint("last") for name in ("whole", "cut")))


def test_changed_data_is_not_resumed_but_its_checkpoint_starts_a_new_run(brief, tmp_path):
    first = training(brief, tmp_path)
    last = RunFolder(tmp_path).checkpoint("last")
    image = tmp_path / "data/JPEGImages/picture3.ppm"
    shutil.copy(image.with_stem("picture4"), image)
    with pytest.raises(InputError, match=r"picture3\.ppm has changed since the run began"):
        first.run()
    with pytest.raises(InputError, match=f"have changed since the run began.*--weights {last}"):
        training(brief, tmp_path, resume=True)
    training(replace(brief, weights=str(last), max_epoch=0, seed=1), tmp_path / "new").run()
    ours = read_arrays(last)[0]
    theirs = read_arrays(RunFolder(tmp_path / "new").checkpoint("best"))[0]
    assert all((ours[name] == theirs[name]).all() for name in ours) and (tmp_path / "new/model.onnx").exists()


def test_a_damaged_or_newer_checkpoint_is_refused(brief, tmp_path):
    training(brief, tmp_path)
    last = RunFolder(tmp_path).checkpoint("last")
    whole = last.read_bytes()
    for data, said in ((whole[:-9], "damaged"), (whole.replace(b'version\\": 1', b'version\\": 2'), "a newer release")):
        last.write_bytes(data)
        with pytest.raises(InputError, match=said):
            read_checkpoint(last)
    save_file({}, last)
    with pytest.raises(InputError, match="no checkpoint"):
        read_checkpoint(last)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"model": "ssd30"}, r"not 'ssd30' \(did you mean 'ssd300'"),
        ({"model": "yolov8n.onnx"}, "--model must be ssd300, ssd512, or Darknet's"),
        ({"model": "ssd300"}, "SSD needs a pretrained backbone"),
        (
            {"model": "ssd300", "weights": "resnet19"},
            "--weights must be resnet18, resnet34, resnet50 or a .safetensors",
        ),
        ({"model": "ssd300", "weights": "none.safetensors"}, "cannot read the model"),
        ({"weights": None}, r"there is no .*small\.weights; give whole or partial --weights"),
        ({"weights": "resnet18"}, "is a backbone for SSD"),
    ],
)
def test_a_bad_start_is_refused_before_anything_is_written(brief, tmp_path, given, said):
    with pytest.raises(InputError, match=said):
        training(replace(brief, **given), tmp_path / "out")
    assert not (tmp_path / "out").exists()
