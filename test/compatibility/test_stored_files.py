"""Files that the release wrote still open, and give the same results."""

import hashlib
import json
import shutil

import numpy as np
import onnx
import pytest
import yaml
from compatibility.released import NAMES, STORED, assert_includes, frame, needs_eval, stored

from jsk_dl_perception import Detector


@pytest.fixture(scope="module")
def folder(workspace):
    for name in ("descriptor.yaml", "every_key.yaml", "export.onnx", "frames.mcap"):
        shutil.copy(STORED / name, workspace.folder)
    workspace.run("inspect model.onnx --write-descriptor new.yaml --export-onnx new.onnx")
    return workspace.folder


@pytest.mark.parametrize("name", ["descriptor.yaml", "export.onnx", "new.yaml", "new.onnx"])
def test_a_model_file_gives_the_released_detections(workspace, folder, monkeypatch, name):
    monkeypatch.setenv("JSK_DL_RUNTIME_DIR", workspace.environment["JSK_DL_RUNTIME_DIR"])
    with Detector(folder / name, device="cpu") as detector:
        assert detector.label_names == NAMES
        assert detector.nms_thresh == 0.7
        found = detector.detect(frame())
    released = stored("outputs/detect.json")["frames"][0]["detections"]
    assert found.labels == [each["label"] for each in released]
    np.testing.assert_allclose(found.boxes, [each["box"] for each in released], atol=0.011)
    np.testing.assert_allclose(found.scores, [each["score"] for each in released], atol=1e-4)


def test_every_key_of_a_descriptor_is_read(workspace, folder):
    assert_includes(workspace.json("inspect --model every_key.yaml"), stored("outputs/inspect_descriptor.json"))


def test_a_new_descriptor_has_the_released_keys(folder):
    assert_includes(*(yaml.safe_load((folder / name).read_text()) for name in ("new.yaml", "descriptor.yaml")))


def test_a_new_export_has_the_released_tensors_and_metadata(folder):
    import onnxruntime

    pixels = np.random.RandomState(0).randint(0, 256, (1, 64, 64, 3)).astype(np.uint8)
    outputs = []
    metadata = []
    for path in (folder / "new.onnx", folder / "export.onnx"):
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        outputs.append(session.run(["jsk_dl/boxes", "jsk_dl/scores"], {"jsk_dl/pixels": pixels}))
        entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        metadata.append({"names": entries["names"], "jsk_dl": json.loads(entries["jsk_dl"])})
    assert_includes(*metadata)
    for new, released in zip(*outputs, strict=True):
        assert (new.dtype, new.shape) == (released.dtype, released.shape)
        np.testing.assert_allclose(new, released, rtol=1e-3)


@needs_eval
@pytest.mark.parametrize("case", ["bag", "images"])
def test_eval_resumes_from_a_checkpoint(workspace, folder, case):
    facts = stored(f"eval_checkpoint_{case}.json")
    identity = facts["identity"] | {"sha256": hashlib.sha256((folder / facts["weights"]).read_bytes()).hexdigest()}
    paths = [folder / name for name in facts["files"]]
    files = [[str(path), path.stat().st_size, path.stat().st_mtime_ns] for path in paths]
    # The name that format version 1 gives it.
    key = json.dumps([[identity, facts["topic"]], files], sort_keys=True)
    checkpoint = folder / case.upper() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    checkpoint.parent.mkdir()
    shutil.copy(STORED / f"eval_checkpoint_{case}.npz", checkpoint)

    result = workspace.json(f"{facts['command']} --checkpoints {checkpoint.parent.name}")

    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    # The latencies are those that the release measured, which only the checkpoint has.
    assert_includes(result, facts["result"])
