"""16-bit cameras that use a part of their range."""

import cv2
import numpy as np
import pytest

from jsk_dl_perception.images.encodings import decode_image, decode_message, to_colour, to_frame

SENSORS = {"10-bit": (4, 0), "12-bit": (16, 0), "14-bit": (64, 0), "thermal": (3, 7500), "centikelvin": (8, 29_000)}
each_sensor = pytest.mark.parametrize(("gain", "offset"), SENSORS.values(), ids=SENSORS)


@pytest.fixture(scope="module")
def grey():
    """A smooth scene with values from 0 to 255, and some of both ends."""
    patches = np.random.default_rng(0).integers(-20, 276, (24, 24)).astype(np.float32)
    return cv2.resize(patches, (256, 256), interpolation=cv2.INTER_CUBIC).clip(0, 255).astype(np.uint16)


def as_mono8(pixels, pixel_range="auto"):
    return to_frame(pixels, "mono16", pixel_range).pixels[:, :, 0].astype(int)


@each_sensor
def test_each_sensor_gives_the_scene(grey, gain, offset):
    assert np.abs(as_mono8(grey * gain + offset) - grey).max() <= 1
    assert np.array_equal(as_mono8(grey * gain + offset, (offset, offset + 255 * gain)), grey)


@each_sensor
@pytest.mark.parametrize("value", [0, 65535, 40_000])
def test_a_hot_or_dead_pixel_changes_no_other(grey, gain, offset, value):
    # A small thermal camera's size, at which every pixel is sampled.
    clean = grey[:60, 80:160] * gain + offset
    marred = clean.copy()
    marred[0, 0] = value
    assert np.abs(as_mono8(marred) - as_mono8(clean)).ravel()[1:].max() <= 1


@pytest.mark.parametrize("scene", ["noisy", "half as bright", "dark and widened", "flat"])
def test_a_full_range_frame_is_only_divided(grey, scene):
    noise = np.random.default_rng(0).integers(0, 256, grey.shape, np.uint16)
    pixels = {
        "noisy": grey * 256 + noise,
        "half as bright": grey * 128 + noise,
        "dark and widened": grey // 8 * 257,
        "flat": np.full_like(grey, 30_000),
    }[scene]
    assert np.array_equal(as_mono8(pixels), np.rint(pixels / 257))


def test_a_scene_that_slowly_brightens_never_jumps(grey):
    means = [as_mono8((grey * gain).astype(np.uint16)).mean() for gain in np.geomspace(1.5, 250, 600)]
    assert np.abs(np.diff(np.log(means))).max() < 0.06


def test_full_and_values_outside_a_given_range():
    pixels = np.uint16([[0, 99, 100, 355, 610, 4095]])
    assert as_mono8(pixels, (100, 610)).tolist() == [[0, 0, 0, 128, 255, 255]]
    assert as_mono8(pixels, "full").tolist() == [[0, 0, 0, 1, 2, 16]]


def test_a_pale_colour_keeps_its_hue():
    pixels = np.full((8, 8, 3), (4080, 3200, 2400), np.uint16)
    assert to_frame(pixels, "rgb16").pixels[0, 0].tolist() == [255, 200, 150]


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pgm"])
def test_files_are_scaled_as_frames_are(grey, suffix):
    data = cv2.imencode(suffix, grey * 3 + 7500)[1].tobytes()
    assert np.array_equal(decode_image(data, "file")[:, :, 1], as_mono8(grey * 3 + 7500))
    assert decode_image(data, "file", "full").max() == round((7500 + 3 * 255) / 257)


@pytest.mark.parametrize("encoding", ["mono16", "bayer_rggb16"])
@pytest.mark.parametrize("pixel_range", ["auto", (0, 8000)])
def test_compressed_frames_are_scaled_as_raw_ones(grey, encoding, pixel_range):
    compressed = decode_message(cv2.imencode(".png", grey * 16)[1], f"{encoding}; png compressed ", pixel_range)
    assert np.array_equal(compressed.pixels, to_colour(to_frame(grey * 16, encoding, pixel_range), "bgr"))
    assert compressed.pixels.max() > 120
