import pytest

from jsk_dl_perception.errors import one_line


@pytest.mark.parametrize(
    ("error", "quoted"),
    [
        (MemoryError("Out of memory (limit: 8 bytes)."), "Out of memory (limit: 8 bytes)"),
        (OSError("====\nlibcudnn.so.9:\n  file too short\n===="), "libcudnn.so.9: file too short"),
        (ValueError("x" * 9000), "x" * 500),
        (MemoryError(), "MemoryError"),
    ],
    ids=["full stop", "banner", "long", "empty"],
)
def test_a_librarys_error_fits_into_a_sentence(error, quoted):
    assert one_line(error) == quoted
