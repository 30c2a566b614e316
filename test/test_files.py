import os
import tracemalloc

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.files import expand_path, files_below, read_text, read_yaml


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


def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path):
    (tmp_path / "labels.json").touch()
    os.truncate(tmp_path / "labels.json", 3 << 30)
    tracemalloc.start()
    with pytest.raises(InputError, match="larger than the limit of 2048 MiB"):
        read_text(tmp_path / "labels.json", 2 << 30)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_an_endless_device_is_refused_and_not_cut():
    with pytest.raises(InputError, match="larger than the limit of 64 MiB"):
        read_text(expand_path("/dev/zero"), 2 << 30)


@pytest.mark.parametrize(
    ("text", "line", "name"),
    [
        ("names:\n\u00a0\u00a0- cup\n\u00a0\u00a0- mug\n", 2, "no-break space"),
        ("a: 1\ninput:\n \u00a0width: 3\n", 3, "no-break space"),
        ("weights:\u00a0w.onnx\n", 1, "no-break space"),
        ("- cup\n-\u202fmug\n", 2, "narrow no-break space"),
        ("names:\n\u30000: 猫\n", 2, "ideographic space"),
    ],
)
def test_yaml_names_a_space_that_only_looks_like_one(tmp_path, text, line, name):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=f"line {line}: the {name} "):
        read_yaml(tmp_path / "a.yaml")


def test_such_a_space_is_text_inside_a_name(tmp_path):
    (tmp_path / "a.yaml").write_text("- tea\u00a0cup\n- 三毛\u3000猫\n")
    assert read_yaml(tmp_path / "a.yaml") == ["tea\u00a0cup", "三毛\u3000猫"]


@pytest.mark.parametrize("given", ["link/../x", "link/../inner/../x", "real/inner/../x", "real/../link/./../x", "x"])
def test_a_path_names_the_file_that_the_operating_system_opens(tmp_path, given):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    (tmp_path / "x").write_text("beside the link")
    (tmp_path / "real/x").write_text("beside its target")
    path = expand_path(given, tmp_path)
    assert ".." not in path.parts
    assert path.read_text() == (tmp_path / given).read_text()


def test_a_walk_follows_links_once_and_prefers_a_folders_own_name(tmp_path):
    for name in ("top/z/a", "top/.hidden/b", "top/.c", "elsewhere/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    top = tmp_path / "top"
    (top / "linked").symlink_to("../elsewhere")
    (top / "latest").symlink_to("z")
    (top / "z/loop").symlink_to("..")
    assert sorted(files_below(top)) == [top / "linked/d", top / "z/a"]
