"""One scene in every encoding, and what Debian's cv_bridge makes of each."""

import io
import json
import os
import struct
import subprocess
import zlib
from functools import cache

import cv2
import numpy as np
import pytest

BAYER = [f"bayer_{order}{bits}" for order in ("rggb", "bggr", "gbrg", "grbg") for bits in (8, 16)]
RGB = ["rgb8", "bgr8", "rgba8", "bgra8", "8UC3", "rgb16", "bgra16"]
YUV = ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21"]
ENCODINGS = [*RGB, *YUV, *BAYER, "mono8", "mono16"]
NOISE = np.random.default_rng(0).integers(0, 256, (10, 14, 3), np.uint8)
_CV_BRIDGE_SCRIPT = """
import json, sys, types, cv_bridge, numpy
results = []
for fields, wanted in json.load(sys.stdin):
    message = types.SimpleNamespace(**{**fields, "data": bytes.fromhex(fields["data"])})
    results.append(cv_bridge.CvBridge().imgmsg_to_cv2(message, wanted))
numpy.savez(sys.stdout.buffer, *results)
"""


def in_encoding(bgr, encoding):
    """Return the array that a camera with this encoding would send."""
    if encoding in YUV:
        return _in_yuv(bgr, encoding)
    has_16_bits = encoding.endswith("16") or encoding.startswith("16U")
    # The low byte differs from the high one, so that a swap of the two shows.
    values = bgr.astype(np.uint16) * 256 + (bgr ^ 0x55) if has_16_bits else bgr
    blue, green, red = np.moveaxis(values, 2, 0)
    channels = {"b": blue, "g": green, "r": red, "a": np.full_like(red, 7)}
    name = encoding.rstrip("168")
    if name.startswith("bayer_"):
        mosaic = np.empty_like(red)
        for index, colour in enumerate(name.removeprefix("bayer_")):
            cells = np.s_[index // 2 :: 2, index % 2 :: 2]
            mosaic[cells] = channels[colour][cells]
        return mosaic
    order = {"mono": "r", "8UC3": "bgr", "16UC3": "bgr"}.get(name, name)
    return np.dstack([channels[colour] for colour in order])


def _in_yuv(bgr, encoding):
    height = len(bgr)
    planes = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    luma = planes[:height]
    u, v = planes[height:].reshape(2, height // 2, -1)
    chroma = np.dstack([v, u] if encoding == "nv21" else [u, v]).reshape(len(u), -1)
    if encoding.startswith("nv"):
        return np.vstack([luma, chroma])
    chroma = chroma.repeat(2, axis=0)
    return np.dstack([chroma, luma] if encoding in ("yuv422", "uyvy") else [luma, chroma])


def message_fields(pixels, encoding, padding=0, big_endian=False):
    """Return the fields of a sensor_msgs/Image, with `padding` bytes after each row."""
    rows = (pixels.byteswap() if big_endian else pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
    height = len(pixels) * 2 // 3 if encoding.startswith("nv") else len(pixels)
    shape = {"width": pixels.shape[1], "height": height, "step": rows.shape[1], "is_bigendian": int(big_endian)}
    return {"encoding": encoding, "data": rows.tobytes(), **shape}


def run_debians_cv_bridge(requests):
    """Return cv_bridge's array for each pair of a message's fields and a wanted encoding."""
    text = json.dumps([({**fields, "data": bytes(fields["data"]).hex()}, wanted) for fields, wanted in requests])
    # A sourced ROS 2 has libraries of the same names as Debian's.
    result = subprocess.run(
        ["/usr/bin/python3", "-I", "-c", _CV_BRIDGE_SCRIPT], input=text.encode(), capture_output=True, env={}
    )
    if result.returncode:
        raise RuntimeError(result.stderr.decode().splitlines()[-1])
    return list(np.load(io.BytesIO(result.stdout)).values())


def _need_debians_cv_bridge():
    if not os.path.isdir("/usr/lib/python3/dist-packages/cv_bridge"):
        pytest.skip("needs Debian's python3-cv-bridge")


@cache
def cv_bridge_results():
    """Return its bgr8 for NOISE in each encoding. Where it lacks a name, it gets the same samples under another."""
    _need_debians_cv_bridge()
    same = {"8UC3": "bgr8", **dict.fromkeys(("uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21"), "yuv422")}
    names = [same.get(encoding, encoding) for encoding in ENCODINGS]
    requests = [(message_fields(in_encoding(NOISE, name), name), "bgr8") for name in names]
    return dict(zip(ENCODINGS, run_debians_cv_bridge(requests), strict=True))


def debians_cv_bridge():
    """Return the text of a module `cv_bridge` that calls Debian's, which only Debian's Python can load."""
    _need_debians_cv_bridge()
    return f"""
import sys
sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})
from support.cameras import run_debians_cv_bridge

class CvBridge:
    def imgmsg_to_cv2(self, message, wanted):
        fields = ("encoding", "data", "width", "height", "step", "is_bigendian")
        return run_debians_cv_bridge([({{name: getattr(message, name) for name in fields}}, wanted)])[0]
"""


def image_stating_size(suffix, side):
    """Return a small JPEG or PNG whose header states another size."""
    data = bytearray(cv2.imencode(suffix, NOISE)[1].tobytes())
    if suffix == ".jpg":
        struct.pack_into(">2H", data, data.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">2I", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)
