"""Training on what `jsk-dl extract` wrote: no score against pre-labels passes for accuracy."""

import json

import yaml
from PIL import Image

from support import bags, shapes
from support.machine import jsk_dl
from support.scoring import command
from support.training import as_flags, needs_torch, small_model

pytestmark = needs_torch


def test_every_score_on_pre_labels_is_called_agreement(tmp_path, spotter):
    frames = tmp_path / "frames"
    bag = bags.mcap_file(tmp_path / "run", bags.frames(range(10)))
    command("extract", bag, "-o", frames, "--format", "yolo", "--model", spotter, "--device", "cpu")
    # The last image, which is one of two for validation, has been corrected.
    marks = frames / "model_labelled.txt"
    marks.write_text("\n".join(marks.read_text().split()[:-1]))
    settings = small_model(tmp_path, "yolo") | {"max_epoch": 1, "cpu_threads": 1, "device": "cpu"}
    test_set = shapes.write(tmp_path / "test", seeds=range(4))
    class_map = ",".join(f"{name}=red" for name in shapes.NAMES)
    out = tmp_path / "out"
    outcome = jsk_dl("train", frames, "-o", out, "--test", test_set, "--class-map", class_map, *as_flags(settings))
    assert outcome.returncode == 0, outcome.stderr

    note = "agreement with a model's labels, not accuracy: 1 of 2 frames are model-labelled"
    assert json.loads((out / "result.json").read_text())["metrics_notes"] == {"val": note, "test": None}
    scores = [line for line in outcome.stderr.splitlines() if "AP50" in line]
    assert scores and all("agreement with a model's labels" in line for line in scores)
    summary = dict(line.split(": ", 1) for line in outcome.stdout.splitlines())
    assert note in summary["validation"] and "agreement" not in summary["test"]
    assert note in (out / "label_check.txt").read_text()
    with Image.open(out / "progress.png") as chart:
        assert chart.info["Description"] == note
    # The descriptor has no score.
    assert set(yaml.safe_load((out / "model.yaml").read_text())) == {"weights", "input", "label_names"}
