import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.images.encodings import to_colour, to_frame, unpack_image
from support.cameras import ENCODINGS, NOISE, cv_bridge_results, in_encoding, message_fields

RED = 200
GREEN = 90
BLUE = 30
# That colour in BT.601 video range.
Y = 116
U = 85
V = 181


def tiled(*rows):
    """Return an 8x8 image that repeats these rows of pixels."""
    return np.tile(np.array(rows, np.uint8), (8 // len(rows), 8 // len(rows[0])) + (1,) * (np.ndim(rows) - 2))


def bayer(order):
    value = {"r": RED, "g": GREEN, "b": BLUE}
    return tiled([value[order[0]], value[order[1]]], [value[order[2]], value[order[3]]])


SCENES = {
    "bgr8": tiled([[BLUE, GREEN, RED]]),
    "8UC3": tiled([[BLUE, GREEN, RED]]),
    "rgb8": tiled([[RED, GREEN, BLUE]]),
    "rgba8": tiled([[RED, GREEN, BLUE, 7]]),
    "bgra8": tiled([[BLUE, GREEN, RED, 7]]),
    "rgb16": tiled([[RED, GREEN, BLUE]]).astype(np.uint16) * 257,
    **dict.fromkeys(("yuv422", "uyvy"), tiled([[U, Y], [V, Y]])),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), tiled([[Y, U], [Y, V]])),
    "nv12": np.vstack([tiled([Y]), tiled([U, V])[:4]]),
    "nv21": np.vstack([tiled([Y]), tiled([V, U])[:4]]),
    **{f"bayer_{order}8": bayer(order) for order in ("rggb", "bggr", "gbrg", "grbg")},
    "bayer_grbg16": bayer("grbg").astype(np.uint16) * 257,
}


@pytest.mark.parametrize("encoding", SCENES)
def test_one_colour_in_every_encoding_with_padded_rows(encoding):
    rows = SCENES[encoding].reshape(len(SCENES[encoding]), -1).view(np.uint8)
    padded = np.pad(rows, ((0, 0), (0, 5)), constant_values=255)
    frame = to_frame(unpack_image(padded.tobytes(), encoding, 8, 8, padded.shape[1], False), encoding)
    assert frame.size == (8, 8)
    np.testing.assert_allclose(to_colour(frame, "rgb"), np.broadcast_to([RED, GREEN, BLUE], (8, 8, 3)), atol=2)


@pytest.mark.parametrize("encoding", [*SCENES, "mono16"])
def test_only_a_conversion_writes_into_the_allocated_array(encoding):
    scene = SCENES.get(encoding, np.zeros((8, 8), np.uint16))
    pixels = np.random.default_rng(0).integers(np.iinfo(scene.dtype).max, size=scene.shape, dtype=scene.dtype)
    allocated = []

    def allocate(shape):
        allocated.append(np.zeros(shape, np.uint8))
        return allocated[-1]

    expected = to_frame(pixels, encoding)
    frame = to_frame(pixels, encoding, allocate=allocate)
    assert frame.layout == expected.layout and np.array_equal(frame.pixels, expected.pixels)
    if np.shares_memory(expected.pixels, pixels):
        assert not allocated
    else:
        assert len(allocated) == 1 and frame.pixels is allocated[0]


def test_big_endian():
    assert to_frame(unpack_image(b"\xc8\x00\x10\x00", "mono16", 2, 1, 4, True), "mono16").pixels.ravel().tolist() == [
        199,
        16,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bgr8", 4, 4, 12), "takes 48 bytes, but its data has 40"),
        (("bgr8", 4, 2, 0), "step is 0"),
        (("bgr8", 0, 0, 0), r"empty \(0x0\)"),
        (("bgr8", 9000, 9000, 27000), "the limit is"),
        (("nv12", 4, 3, 4), "even frame size"),
        (("16UC1", 2, 2, 4), "depth image"),
        (("hsv8", 2, 2, 6), "unknown encoding 'hsv8'"),
    ],
)
def test_a_bad_message_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        unpack_image(bytes(40), *arguments, False)


@pytest.mark.parametrize(
    ("pixels", "encoding", "message"),
    [
        (np.zeros((4, 4, 3), np.float32), "bgr8", "these are float32"),
        (np.zeros((4, 4), np.uint8), "bgr8", r"shape \(4, 4\)"),
        (np.zeros((3, 8, 8), np.uint8), "rgb8", r"\(height, width, 3\)"),
        (np.zeros((4, 5), np.uint8), "nv12", "even frame size"),
    ],
)
def test_pixels_that_do_not_fit_their_encoding_are_refused(pixels, encoding, message):
    with pytest.raises(InputError, match=message):
        to_frame(pixels, encoding)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_colours_are_cv_bridges_however_the_rows_are_stored(encoding):
    pixels = in_encoding(NOISE, encoding)
    expected = cv_bridge_results()[encoding]
    for padding, big_endian in [(0, False), (7, False), (5, True)]:
        fields = message_fields(pixels, encoding, padding, big_endian)
        shape = fields["width"], fields["height"], fields["step"]
        frame = to_frame(unpack_image(fields["data"], encoding, *shape, big_endian), encoding)
        np.testing.assert_array_equal(to_colour(frame, "bgr"), expected)
