"""The weights of a seeded Chainer network, from NumPy alone, so that a machine without Chainer can make its snapshot.

It runs on Python 3.8 too, and imports nothing of the package.
"""

import hashlib
import zlib

import numpy as np


def seeded_array(name, shape):
    """Return an array that depends only on its name and shape, and with which a signal keeps its strength."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    # Uniform values need no logarithm, whose last bit differs between machines.
    noise = (2 * random.random_sample(shape) - 1).astype(np.float32)
    key = name.rpartition("/")[2]
    if key == "W" and len(shape) > 1:
        pixel_spread = 60 if shape[1] == 3 else 1
        return noise * np.float32(np.sqrt(6 / np.prod(shape[1:])) / pixel_spread)
    if key in ("W", "gamma"):
        ends_bottleneck = "/bn3/" in name or "/conv3/bn/" in name
        return (1 + noise / 4) * np.float32(0.25 if ends_bottleneck else 1)
    return 1 + noise / 4 if key == "avg_var" else noise / 8


def checksum(arrays):
    """Return the sha256 of a snapshot's float arrays."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        values = arrays[name]
        if values.dtype == np.float32:
            digest.update(name.encode() + values.tobytes())
    return digest.hexdigest()
