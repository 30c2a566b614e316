"""Depth as drivers and image_transport write it."""

import struct
from itertools import groupby

import cv2
import numpy as np

RAW = {"16UC1": "<u2", "mono16": "<u2", "32FC1": "<f4"}
COMPRESSED = [
    f"{encoding}; compressedDepth{codec}" for encoding in ("16UC1", "32FC1") for codec in ("", " png", " rvl")
]


def values(metres, encoding):
    if encoding == "32FC1":
        return metres.astype(np.float32)
    return np.rint(np.nan_to_num(metres, posinf=0, neginf=0).clip(0, 65) * 1000).astype(np.uint16)


def rvl(pixels):
    """One value at a time, unlike the package's decoder."""
    numbers = []
    previous = 0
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


def compressed_depth(metres, form):
    """With image_transport's defaults: floats as inverse depth, up to 10 m."""
    scale = 100 * 101
    offset = 1 - 100 * 101 / 10
    if form.startswith("32FC1"):
        valid = (metres > 0.2) & (metres < 10)
        pixels = np.where(valid, scale / np.where(valid, metres, 1) + offset, 0).astype(np.uint16)
    else:
        # For integers the two numbers are whatever was in memory.
        pixels = values(metres, "16UC1")
        scale = float("nan")
        offset = 7e30
    body = rvl(pixels) if form.endswith("rvl") else cv2.imencode(".png", pixels)[1].tobytes()
    return struct.pack("<iff", 0, scale, offset) + body
