"""The bags of `jsk-dl pack` and of `jsk-dl eval --save-bag`."""

import pytest
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader

from support.bags import GROUND_TRUTH, picture, square
from support.labels import coco, folder_of, voc
from support.scoring import command, refusal, result_of


@pytest.mark.parametrize("name", ["run", "run.mcap", "run.db3", "run.bag"])
@pytest.mark.parametrize("write_labels", [coco, voc])
def test_a_packed_folder_scores_as_the_folder_does(name, write_labels, tmp_path, model):
    files = "0.png", "1.jpg", "2.bmp", "3.png"
    images = folder_of(tmp_path / "images", {file: picture(number) for number, file in enumerate(files)})
    objects = {"0.png": [("red", square(0), "flag")], "1.jpg": [("red", square(1)), ("blue", square(9))], "2.bmp": []}
    labels = write_labels(tmp_path / "labels", objects)
    assert "4 frames" in command("pack", images, "--labels", labels, "-o", tmp_path / name).out
    expected = result_of("eval", images, "--labels", labels, *model)
    for where in (labels, "/ground_truth/detections"):
        result = result_of("eval", tmp_path / name, "--labels", where, *model)
        assert (result["frames"], result["metrics"]["working"]) == (expected["frames"], expected["metrics"]["working"])
    with AnyReader([tmp_path / name]) as reader:
        messages = [reader.deserialize(data, topic.msgtype) for topic, _, data in reader.messages()]
    stored = {message.header.frame_id: message.data.tobytes() for message in messages if hasattr(message, "format")}
    assert len(messages) == 8 and stored["1.jpg"] == (images / "1.jpg").read_bytes()


def test_pack_refuses_what_would_give_a_wrong_bag(tmp_path):
    images = folder_of(tmp_path / "images", {"a.png": picture(0)})
    path = tmp_path / "run.mcap"
    assert "no frame has labels" in refusal("pack", images, "--labels", coco(tmp_path / "l", {"b.png": []}), "-o", path)
    assert "no name that ROS takes" in refusal("pack", images, "-o", path, "--topic", "my camera")
    command("pack", images, "-o", path)
    assert "never replaced" in refusal("pack", images, "-o", path)
    assert "is a bag already" in refusal("pack", path, "-o", tmp_path / "other")


def test_saved_detections_score_as_the_model_did(labelled_bag, model, tmp_path):
    saved = tmp_path / "found.mcap"
    direct = result_of("eval", labelled_bag, "--labels", GROUND_TRUTH, *model, "--save-bag", saved)
    with saved.open("rb") as file:
        kinds = [schema.name for schema, _, _ in make_reader(file).iter_messages()]
    assert kinds == ["vision_msgs/msg/LabelInfo", *["vision_msgs/msg/Detection2DArray"] * 5]
    for source, labels, where in (
        (labelled_bag, GROUND_TRUTH, saved),
        (saved, f"{labelled_bag}:{GROUND_TRUTH}", "/detector/detections"),
    ):
        again = result_of("eval", source, "--labels", labels, "--detections", where)
        assert again["metrics"] == direct["metrics"] and again["model"] is None
