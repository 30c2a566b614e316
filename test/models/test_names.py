import json

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.models.names import BUILT_IN, fit_names, read_names
from support.machine import shared


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.names", "\ufeff no \r\n\r\n猫\r\n\r\n".encode()),
        ("a.txt", "no\n\n猫".encode("utf-16")),
        ("a.yaml", "[no, '', 猫]".encode()),
        ("a.yaml", "nc: 3\nnames: {2: 猫, 0: no, 1: ''}".encode()),
    ],
)
def test_names_are_clean_and_a_blank_keeps_its_id(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert fit_names(read_names(str(tmp_path / name)), 3) == ("no", "1", "猫")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n\n", "holds no names"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.yaml", b"{0: a, 2: b}", "no name for id 1"),
        ("a.yaml", b"{0: a, 0: b}", "'0' stands twice"),
        ("a.yaml", b"a: [", "not valid YAML"),
    ],
)
def test_a_bad_names_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_names(str(tmp_path / name))


def test_a_mistyped_set_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'coco'"):
        read_names("cocoo")


def test_background_and_cocos_two_numberings_come_to_the_same():
    assert fit_names(["__background__", "big\xa0cat"], 1) == ("big cat",)
    assert fit_names(BUILT_IN["coco"], 90)[89] == fit_names(BUILT_IN["coco91"], 80)[79] == "toothbrush"
    with pytest.raises(InputError, match="2 names, but the model has 1"):
        fit_names(["dog", "cat"], 1)


def test_the_built_in_names_are_cocos():
    categories = json.loads(shared("data/coco_val/instances.json").read_text())["categories"]
    assert [category["name"] for category in categories] == BUILT_IN["coco"]
    assert all(BUILT_IN["coco91"][category["id"] - 1] == category["name"] for category in categories)
