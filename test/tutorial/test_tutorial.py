"""The tutorial's commands, as they stand in its page, with the real OWL-ViT and at a small size."""

import json
import os
import re
import shlex
import subprocess
from contextlib import closing

import cv2
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from support import kitchen
from support.machine import ROOT, cached, shared
from support.ros import Peer, image, labels
from support.scoring import result_of

pytestmark = pytest.mark.timeout(900)
VIEWS = 10
# Of two equal flags, the later one holds. A re-export stands in for the catalog's YOLOX, which is not on the hub.
SMALL_TRAINING = "--input-size 128 --batch-size 4 --max-epoch 60 --no-mosaic --no-flip --cpu-threads 2 --model"


def tutorial_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def run(*command):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def correct_one(folder):
    """Do in a file what a person does in labelme. Return the file and its new content."""
    path = min(folder.glob("*.json"))
    content = json.loads(path.read_text())
    content["flags"]["model-labelled"] = False
    content["shapes"][0]["points"][0][0] += 1
    path.write_text(json.dumps(content))
    return path, path.read_bytes()


def test_from_a_bag_and_words_to_a_running_node(tmp_path, monkeypatch):
    train_python = os.environ.get("JSK_DL_TEST_TRAIN")
    if not train_python:
        pytest.skip("needs PyTorch beside ROS: run scripts/test --tutorial")
    cached("owlvit-base-patch32")
    try_words, extract, label, train, replay, detect, extract_more = tutorial_commands()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))
    kitchen.record(tmp_path / "kitchen.mcap", VIEWS, seed=0)
    kitchen.record(tmp_path / "next_day.mcap", 2, seed=1)
    _, both, _ = kitchen.views(3, seed=0)
    cv2.imwrite("photo.jpg", both)

    printed = run(*try_words)
    assert "1 a cup" in printed and "1 a cat" in printed and cv2.imread("words.jpg") is not None
    assert f"Wrote {VIEWS} images with" in run(*extract)
    _, images, _, names = label
    assert (tmp_path / names).read_text().splitlines() == ["a cup", "a cat"]
    corrected, content = correct_one(tmp_path / images)

    in_training_environment = ("env", f"PYTHONPATH={ROOT}", train_python, "-m", "jsk_dl_perception", *train[1:])
    printed = run(*in_training_environment, *SMALL_TRAINING.split(), shared("models/onnx/yolox_nano.onnx"))
    assert "agreement" in printed and (tmp_path / "out/preview.jpg").exists()

    assert "Wrote 2 images with" in run(*extract_more)
    assert corrected.read_bytes() == content

    run(*replay)
    scored = result_of("eval", "kitchen.mcap", "--detections", "found.mcap", "--labels", "frames")
    print(f"measured: the node's AP50 against the pre-labels is {scored['metrics']['AP50']:.3f}")
    assert scored["frames"]["processed"] == 3 * VIEWS and scored["metrics"]["AP50"] > 0.5

    with closing(Peer(tmp_path)) as peer:
        peer.start(*detect, f"namespace:={peer.get_namespace()}")
        camera = peer.create_publisher(Image, "/camera/image_raw", 10)
        results = peer.listen(Detection2DArray, "detector/detections")
        assert set(labels(peer.publish_until(lambda: results, camera, image(both))[0])) == {"a cup", "a cat"}
