"""Reading class names, and fitting them to a model."""

import json

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.models.names import BUILT_IN_NAMES, check_names, read_names
from support.machine import shared

LABEL_MAP = r"""item {
  name: "none_of_the_above"
  label: 0
  display_name: "background"
}
item { name: "1" label: 1 display_name: "no" }
item { name: "\347\214\253" label: 3 }
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.names", "\ufeff no \r\n\r\n猫\r\n\r\n".encode()),
        ("a.txt", "no\n\n猫".encode("utf-16")),
        ("a.yaml", "[no, '', 猫]".encode()),
        ("a.yaml", "nc: 3\nnames: {2: 猫, 0: no, 1: ''}".encode()),
        ("config.json", b'{"id2label": {"0": "no", "1": "", "2": "\\u732b"}}'),
        ("labelmap.prototxt", LABEL_MAP.encode()),
        ("labelmap.txt", LABEL_MAP.encode()),
        ("map.pbtxt", "item { id: 3 name: '猫' }\nitem { name: '/m/01' id: 1 display_name: 'no' }".encode()),
    ],
)
def test_names_are_clean_and_a_blank_keeps_its_id(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert check_names(read_names(str(tmp_path / name)), 3) == ("no", "1", "猫")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n\n", "holds no names"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.yaml", b"{0: a, 2: b}", "no name for id 1"),
        ("a.yaml", b"{0: a, 0: b}", "'0' stands twice"),
        ("a.yaml", b"a: [", "not valid YAML"),
        ("a.prototxt", b"item { label: 1 name: 'a' }\nitem { label: 1 name: 'b' }", "line 2: id 1 is both"),
        ("obj.data", b"classes = 2", "has no line `names = FILE`"),
        ("obj.data", b"names = data/obj.names", "names data/obj.names, which is not there"),
    ],
)
def test_a_bad_names_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_names(str(tmp_path / name))


@pytest.mark.parametrize("written", ["data/obj.names", "obj.names", "/content/darknet/obj.names", r"C:\yolo\obj.names"])
def test_darknets_data_file_leads_to_its_names(tmp_path, written):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/obj.names").write_text("big cat\ndog\n")
    data = tmp_path / "data/obj.data"
    data.write_text(f"classes= 2\r\n#names = other\r\ntrain  = t.txt\r\nnames = {written}\r\n")
    assert read_names(str(data)) == ["big cat", "dog"]
    data.write_text(f"classes = 3\nnames = {written}")
    with pytest.raises(InputError, match=r"says classes = 3, but .*obj\.names has 2 names"):
        read_names(str(data))


@pytest.mark.parametrize("count", [1, 3])
def test_the_wrong_number_of_names_is_refused_with_both_counts_and_none_gives_numbers(count):
    with pytest.raises(InputError, match=f"has {count} names, but the model has 2 classes"):
        check_names(["dog"] * count, 2)
    assert check_names(None, 80)[79] == "79"


def test_an_ssds_background_entry_never_makes_up_for_a_missing_name():
    assert check_names(["background", "cat"], 2, "yolov8") == ("background", "cat")
    assert check_names(["none", "mask"], 2, "caffe_ssd") == ("none", "mask")
    with pytest.raises(InputError, match="2 names with the background, but the model has 2 classes"):
        check_names(["background", "cat"], 2, "caffe_ssd")


def test_cocos_lists_as_tools_ship_them_fit_either_numbering():
    darknet = read_names(str(shared("models/darknet/coco.names")))
    torchvision = [
        "__background__",
        *(name if name in BUILT_IN_NAMES["coco"] else "N/A" for name in BUILT_IN_NAMES["coco91"]),
    ]
    assert (
        check_names(torchvision, 80)
        == check_names(["background", *BUILT_IN_NAMES["coco"]], 80)
        == tuple(BUILT_IN_NAMES["coco"])
    )
    assert check_names(darknet, 90)[71] == "tvmonitor"
    assert check_names(torchvision, 90)[71] == "tv"
    with pytest.raises(InputError, match="80 names, but the model has 90"):
        check_names(darknet[::-1], 90)


def test_a_mistyped_set_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'coco'"):
        read_names("cocoo")


def test_background_and_cocos_two_numberings_come_to_the_same():
    assert check_names(["__background__", "big\xa0cat"], 1) == ("big cat",)
    assert check_names(BUILT_IN_NAMES["coco"], 90)[89] == check_names(BUILT_IN_NAMES["coco91"], 80)[79] == "toothbrush"
    with pytest.raises(InputError, match="2 names, but the model has 1"):
        check_names(["dog", "cat"], 1)


def test_the_built_in_names_are_cocos():
    categories = json.loads(shared("data/coco_val/instances.json").read_text())["categories"]
    assert [category["name"] for category in categories] == BUILT_IN_NAMES["coco"]
    assert all(BUILT_IN_NAMES["coco91"][category["id"] - 1] == category["name"] for category in categories)
