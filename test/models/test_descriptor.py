"""Reading descriptor files."""

import re

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, read_descriptor


def test_every_key_is_read_and_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "weights: w/faces.weights\nconfig: ../faces.cfg\nhead: darknet\nlabel_names: [face, yes]\n"
        "input: {size: [320, 240], channels: BGR, mean: [104, 117, 123], std: 2, resize: letterbox, pad: 0}\n"
    )
    expected = Descriptor(
        weights=f"{tmp_path}/w/faces.weights",
        config=f"{tmp_path.parent}/faces.cfg",
        input=InputSpec(
            size=(320, 240), channels="bgr", mean=(104, 117, 123), std=(2, 2, 2), resize="letterbox", pad=0
        ),
        head="darknet",
        label_names=["face", "yes"],
    )
    assert read_descriptor(tmp_path / "m.yaml") == expected


def test_home_and_package_paths(tmp_path, monkeypatch):
    index = tmp_path / "share/ament_index/resource_index/packages"
    index.mkdir(parents=True)
    (index / "robot").touch()
    monkeypatch.setenv("AMENT_PREFIX_PATH", f"/nowhere:{tmp_path}")
    monkeypatch.setenv("HOME", "/home/robot")
    (tmp_path / "m.yaml").write_text("weights: package://robot/m.weights\nconfig: ~/m.cfg")
    assert read_descriptor(tmp_path / "m.yaml") == Descriptor(f"{tmp_path}/share/robot/m.weights", "/home/robot/m.cfg")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a descriptor must be a map"),
        ("head: ssd", "'weights' is missing"),
        ("weight: a", "unknown key 'weight' (did you mean 'weights'?)"),
        ("weights: [a]", "weights must be a path"),
        ("weights: package://absent/a", "no ROS package 'absent'"),
        ("weights: a\ninput: {sise: 3}", "unknown key 'input.sise' (did you mean 'size'?)"),
        ("weights: a\ninput: {size: [1, 2, 3]}", "input.size must be [width, height]"),
        ("weights: a\ninput: {std: [1, 0, 1]}", "input.std must be one number or three, above 0"),
        ("weights: a\ninput: {mean: nan}", "input.mean must be one number or three"),
        ("weights: a\ninput: {resize: crop}", "input.resize must be one of stretch, letterbox"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(InputError, match=f"m.yaml: .*{re.escape(message)}"):
        read_descriptor(tmp_path / "m.yaml")
