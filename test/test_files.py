import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("text", ["cup\r\n猫\r\n", "a", ""])
def test_text_is_read_as_editors_save_it(tmp_path, encoding, text):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "names") == text.replace("\r", "")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"caf\xe9", r"is not UTF-8 text \(byte 3\)"), ("猫".encode("shift-jis"), "not UTF-8"), (b"cup\0", "not UTF-8")],
)
def test_other_bytes_are_refused_and_never_replaced(tmp_path, data, message):
    (tmp_path / "names").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "names")
