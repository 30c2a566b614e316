"""The decoding of a prototxt's strings. importers/test_caffe.py has the syntax errors."""

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.models.prototxt import read_prototxt


def parse(folder, text):
    (folder / "m.prototxt").write_text(text, encoding="utf-8")
    return read_prototxt(folder / "m.prototxt")


@pytest.mark.parametrize(
    ("written", "expected"),
    [(r'"\347\214\253"', "猫"), ('"猫"', "猫"), (r"'it\'s'", "it's"), (r'"a\\b # c"', r"a\b # c"), ('""', "")],
)
def test_escapes_are_the_bytes_of_utf_8(tmp_path, written, expected):
    assert parse(tmp_path, f"name: {written}").text("name") == expected


@pytest.mark.parametrize("written", [r"caf\351", r"cat\347\214"], ids=["latin-1", "cut off"])
def test_other_bytes_are_refused_with_their_line(tmp_path, written):
    block = parse(tmp_path, f'label: 1\nname: "{written}"')
    with pytest.raises(InputError, match=r"m\.prototxt line 2: name is not UTF-8 text \(byte 3\)"):
        block.text("name")


def test_such_bytes_do_no_harm_in_a_field_that_is_not_read(tmp_path):
    block = parse(tmp_path, r'source: "caf\351" label: 1')
    assert block.integer("label") == 1
    block.refuse_unread(harmless=["source"])
