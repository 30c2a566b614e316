"""Depth as drivers and image_transport write it."""

import struct
from itertools import groupby

import cv2
import numpy as np

RAW_ENCODINGS = ("16UC1", "mono16", "32FC1")
COMPRESSED_FORMATS = [
    f"{encoding}; compressedDepth{codec}" for encoding in ("16UC1", "32FC1") for codec in ("", " png", " rvl")
]


def raw_depth(metres, encoding):
    """Return the array that a driver with this encoding would send."""
    if encoding == "32FC1":
        return metres.astype(np.float32)
    return np.rint(np.nan_to_num(metres, posinf=0, neginf=0).clip(0, 65) * 1000).astype(np.uint16)


def encode_rvl(pixels):
    """Encode 16-bit pixels as RVL, one value at a time, unlike the package's decoder."""
    numbers = []
    previous = 0
    # The extra 0 makes the first run one of zeros, which may be empty.
    runs = [list(run) for _, run in groupby([0, *pixels.ravel().tolist()], bool)]
    del runs[0][0]
    for zeros, others in zip(runs[::2], [*runs[1::2], []], strict=False):
        numbers += [len(zeros), len(others)]
        for value in others:
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    nibbles = []
    for number in numbers:
        while number > 7:
            nibbles.append(8 + number % 8)
            number //= 8
        nibbles.append(number)
    digits = "".join(f"{nibble:x}" for nibble in nibbles) + "0" * (-len(nibbles) % 8)
    words = np.frombuffer(bytes.fromhex(digits), ">u4").astype("<u4")
    return struct.pack("<II", *pixels.shape[::-1]) + words.tobytes()


def compressed_depth(metres, depth_format):
    """Return compressedDepth with image_transport's defaults: floats as inverse depth, up to 10 m."""
    scale = 100 * 101
    offset = 1 - 100 * 101 / 10
    if depth_format.startswith("32FC1"):
        valid = (metres > 0.2) & (metres < 10)
        pixels = np.where(valid, scale / np.where(valid, metres, 1) + offset, 0).astype(np.uint16)
    else:
        # For integers the two numbers are whatever was in memory.
        pixels = raw_depth(metres, "16UC1")
        scale = float("nan")
        offset = 7e30
    body = encode_rvl(pixels) if depth_format.endswith("rvl") else cv2.imencode(".png", pixels)[1].tobytes()
    return struct.pack("<iff", 0, scale, offset) + body
