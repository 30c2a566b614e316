import random
import struct

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.images.depth import decode_depth, decode_rvl, read_pixels, unpack_depth
from support.depth_codecs import COMPRESSED_FORMATS, compressed_depth, encode_rvl

METRES = np.float32([[2, 0, 0.5, 2], [0, 0, 3.25, 1]])


@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize(
    ("encoding", "dtype", "unit"),
    [("16UC1", "u2", 1000), ("mono16", "u2", 1000), ("32FC1", "f4", 1), ("64FC1", "f8", 1)],
)
def test_units_come_from_the_encoding_whatever_the_layout(encoding, dtype, unit, big_endian):
    rows = [row.tobytes() + b"pad" for row in (METRES * unit).astype(f"{'>' if big_endian else '<'}{dtype}")]
    assert unpack_depth(b"".join(rows), encoding, 4, 2, len(rows[0]), big_endian).tolist() == METRES.tolist()


def test_the_largest_integer_is_no_measurement():
    assert unpack_depth(b"\xff\xff\xd0\x07", "16UC1", 2, 1, 4, False).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("encoding", "dtype", "unit"), [("16UC1", ">u2", 1000), ("16UC1", "<u2", 1000), ("32FC1", "<f4", 1)]
)
def test_single_pixels_are_read_from_any_address_and_are_nan_without_a_measurement(encoding, dtype, unit):
    values = (METRES * unit).astype(dtype)
    depth = unpack_depth(memoryview(b"x" + values.tobytes())[1:], encoding, 4, 2, values.strides[0], dtype[0] == ">")
    columns, rows = np.float32([[[0, 2, 1, -1, 4, 3]], [[0, 1, 0, 0, 1, 2]]])
    assert read_pixels(depth, columns, rows)[0] == pytest.approx([2, 3.25, *[np.nan] * 4], nan_ok=True)


@pytest.mark.parametrize("depth_format", [*COMPRESSED_FORMATS, "mono16; compressedDepth png", "16UC1"])
def test_compressed_depth(depth_format):
    assert decode_depth(compressed_depth(METRES, depth_format), depth_format) == pytest.approx(METRES, abs=0.0012)


@pytest.mark.parametrize("depth_format", ["png", "", "16UC1; png compressed mono16"])
def test_a_plain_png_is_millimetres(depth_format):
    assert (
        decode_depth(cv2.imencode(".png", np.uint16(METRES * 1000))[1].tobytes(), depth_format).tolist()
        == METRES.tolist()
    )


def test_rvl_as_image_transport_writes_it():
    data = bytes.fromhex("04000000020000002de78c238fe92a2130ffff3b")
    assert decode_rvl(data).tolist() == [[0, 0, 2000, 2001], [1990, 0, 65535, 1]]


@pytest.mark.parametrize("holes", [0, 0.3, 0.999, 1])
def test_rvl_is_lossless(holes):
    generator = np.random.default_rng(0)
    pixels = np.uint16(generator.integers(1, 1 << 16, (61, 83)) * (generator.random((61, 83)) >= holes))
    assert np.array_equal(decode_rvl(encode_rvl(pixels)), pixels)


@pytest.mark.parametrize(
    ("data", "depth_format", "message"),
    [
        (b"", "16UC1; compressedDepth", "has only 0 bytes"),
        (bytes(99), "16UC1; compressedDepth png", "is not an image that can be decoded"),
        (bytes(99), "16UC1; compressedDepth zstd", "is not compressedDepth in PNG or RVL"),
        (cv2.imencode(".jpg", np.zeros((8, 8), "u1"))[1].tobytes(), "jpeg", "is not compressedDepth"),
        (cv2.imencode(".png", np.zeros((8, 8), "u1"))[1].tobytes(), "png", "does not hold one 16-bit channel"),
        (compressed_depth(METRES, "16UC1; rvl")[:-4], "16UC1; compressedDepth rvl", "cut off or damaged"),
        (bytes(12) + struct.pack("<III", 99999, 99999, 0), "16UC1; compressedDepth rvl", "the limit is"),
    ],
    ids=range(7),
)
def test_what_is_no_depth_is_refused(data, depth_format, message):
    with pytest.raises(InputError, match=message):
        decode_depth(data, depth_format)


def test_a_colour_image_or_short_data_is_refused():
    with pytest.raises(InputError, match="encoding 'rgb8' is no depth image"):
        unpack_depth(bytes(12), "rgb8", 2, 2, 6, False)
    with pytest.raises(InputError, match="takes 8 bytes, but its data has 7"):
        unpack_depth(bytes(7), "16UC1", 2, 2, 4, False)


def test_damaged_rvl_is_refused_or_keeps_its_size():
    pixels = np.uint16(np.arange(600).reshape(20, 30) % 7 * 300)
    good = encode_rvl(pixels)
    generator = random.Random(0)
    refused = 0
    for _ in range(500):
        data = bytearray(good)
        at = generator.randrange(8, len(good))
        data[at : at + generator.randrange(9)] = generator.choice([generator.randbytes(4), b"\xff" * 8, b""])
        try:
            assert decode_rvl(bytes(data)).shape == pixels.shape
        except InputError:
            refused += 1
    assert refused > 100
