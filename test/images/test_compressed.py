import io

import cv2
import numpy as np
import pytest
from PIL import Image

from jsk_dl_perception import InputError
from jsk_dl_perception.images.encodings import decode_image, decode_message, to_frame
from support.cameras import NOISE, image_stating_size, in_encoding


def encoded(suffix, pixels=NOISE):
    return cv2.imencode(suffix, pixels)[1].tobytes()


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".bmp", ".ppm", ".webp"])
def test_a_lossless_format_gives_its_pixels(suffix):
    np.testing.assert_array_equal(decode_message(encoded(suffix), "").pixels, NOISE)


@pytest.mark.parametrize("encoding", ["bayer_grbg8", "bayer_rggb8"])
def test_a_compressed_mosaic_gets_its_colours(encoding):
    mosaic = in_encoding(NOISE, encoding)
    found = decode_message(encoded(".png", mosaic), f"{encoding}; png compressed ")
    np.testing.assert_array_equal(found.pixels, to_frame(mosaic, encoding).pixels)


def test_an_exif_tag_turns_a_file_but_not_a_message():
    file = io.BytesIO()
    exif = Image.Exif()
    orientation = 0x0112
    quarter_turn = 6
    exif[orientation] = quarter_turn
    Image.fromarray(NOISE).save(file, "JPEG", exif=exif)
    assert decode_image(file.getvalue(), "photo").shape == (14, 10, 3)
    assert decode_message(file.getvalue(), "jpeg").pixels.shape == (10, 14, 3)


def test_a_jpeg_may_be_padded_but_not_cut_off():
    assert decode_image(encoded(".jpg") + bytes(99), "photo").shape == NOISE.shape
    with pytest.raises(InputError, match="it is cut off"):
        decode_image(encoded(".jpg")[:-40], "photo")


@pytest.mark.parametrize("data", [b"", b"nonsense", encoded(".png")[:30], encoded(".png")[:-40]], ids=range(4))
def test_a_broken_image_is_named(data):
    with pytest.raises(InputError, match=r"photo \(\d+ bytes\) is not an image"):
        decode_image(data, "photo")


def test_a_png_chunk_that_states_gigabytes_never_reaches_the_decoder(monkeypatch):
    data = bytearray(encoded(".png"))
    decoded = []
    data[data.index(b"IDAT") - 4] = 0x7F
    monkeypatch.setattr(cv2, "imdecode", lambda *_: decoded.append(True))
    with pytest.raises(InputError, match="is not an image"):
        decode_image(data, "photo")
    assert decoded == []


@pytest.mark.parametrize("side", [8193, 30_000])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_stated_size_past_the_limit_never_reaches_the_decoder(monkeypatch, suffix, side):
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(InputError, match=r"limit .* 67108864 pixels"):
        decode_image(image_stating_size(suffix, side), "photo")
