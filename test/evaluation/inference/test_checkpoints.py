"""Checkpoints: what an evaluation keeps, and when it is used again."""

import hashlib
import json
import os

import numpy as np
import onnx

from support import bags
from support import spotter as spotters
from support.bags import GROUND_TRUTH, frames
from support.scoring import command, result_of, without_timing


def test_a_bad_bag_does_not_end_the_run_and_the_good_ones_are_kept(write_fleet, tmp_path, model, cache):
    folder = write_fleet(count=3, length=4)
    arguments = "eval", folder, "--labels", GROUND_TRUTH, *model
    expected = result_of(*arguments, "--save-bag", tmp_path / "saved")
    assert list(cache.rglob("*.npz")) == [] and len(list((tmp_path / "saved").glob("run-?.detections.mcap"))) == 3
    bag = folder / "robot1/run.mcap"
    intact = bag.read_bytes()
    bag.write_text("not a bag")
    result = result_of(*arguments, "--min-ap", 0, status=2)
    assert result["partial"] and result["frames"]["processed"] == 8 and "is no MCAP" in result["sources"][1]["error"]
    kept = {path: path.stat().st_mtime_ns for path in cache.rglob("*.npz")}
    bag.write_bytes(intact)
    assert without_timing(result_of(*arguments, "--checkpoints", cache / "checkpoints")) == without_timing(expected)
    assert len(kept) == 2 and all(path.stat().st_mtime_ns == time for path, time in kept.items())


def test_a_checkpoint_is_not_used_for_anything_else_or_when_it_is_damaged(tmp_path, model):
    path = bags.mcap_file(tmp_path / "run", frames(range(2)))
    kept = tmp_path / "kept"
    arguments = "eval", path, *model, "--checkpoints", kept
    command(*arguments)
    (file,) = kept.iterdir()
    os.truncate(file, 300)
    outcome = command(*arguments)
    assert "is run again" in outcome.log and "2 red" in outcome.out
    assert result_of(*arguments, "--score-thresh", 0.99)["counts"] == {}
    bags.mcap_file(path, frames(range(3)))
    assert result_of(*arguments)["counts"] == {"red": 3}
    outcome = command(*arguments[:-1], path / "kept")
    assert "will not resume" in outcome.log and "3 red" in outcome.out


def test_new_weights_in_an_exports_external_data_are_another_model(tmp_path):
    model = tmp_path / "m.onnx"
    data = tmp_path / "m.data"
    onnx.save(spotters.build(), model, save_as_external_data=True, location=data.name, size_threshold=0)
    path = bags.mcap_file(tmp_path / "run", frames([0]))
    kept = tmp_path / "kept"
    for _ in range(2):
        result = result_of("eval", path, "--model", model, "--device", "cpu", "--checkpoints", kept)
        assert result["model"]["sha256"] == hashlib.sha256(model.read_bytes() + data.read_bytes()).hexdigest()
        data.write_bytes(data.read_bytes() + b"\0")
    assert len(list(kept.iterdir())) == 2


def test_a_checkpoint_of_format_version_1_is_found_and_opens(tmp_path, spotter, model):
    """Users keep these files. Whatever changes, this test must pass as it stands."""
    path = bags.mcap_file(tmp_path / "run", frames([0]))
    form = {"size": [64, 64], "resize": "letterbox"} | dict.fromkeys(("channels", "mean", "std", "pad"))
    identity = {"sha256": hashlib.sha256(spotter.read_bytes()).hexdigest(), "config_sha256": None, "head": "yolov8"}
    identity |= {"input": form, "names": ["red", "green", "blue"], "class_ids": [0, 1, 2], "rung": "cpu"}
    identity |= {"score_thresh": 0.25, "nms_thresh": 0.7, "max_detections": 100, "multi_label": False}
    key = json.dumps([[identity, None], [[str(path), path.stat().st_size, path.stat().st_mtime_ns]]], sort_keys=True)
    texts = {
        "format_version": 1,
        "topic": "/old",
        "names": identity["names"],
        "tags": ["c"],
        "skipped": [],
        "losses": [],
    }
    frame = [
        ("stamp", "i8"),
        ("time", "i8"),
        ("tag", "u4"),
        ("size", "u4", 2),
        ("end", "i8"),
        ("ms", "f4"),
        ("done", "?"),
    ]
    np.savez(
        tmp_path / hashlib.sha256(key.encode()).hexdigest()[:32],
        texts=np.frombuffer(json.dumps(texts).encode(), "u1"),
        frames=np.array([(1, 2, 0, (320, 320), 1, 7.5, True)], frame),
        detections=np.array([((0, 0, 9, 9), 0.5, 2)], [("box", "f4", 4), ("score", "f4"), ("name", "u4")]),
    )
    result = result_of("eval", path, *model, "--checkpoints", tmp_path)
    assert (result["counts"], result["timing"]["latency_ms"]["max"]) == ({"blue": 1}, 7.5)
