"""What the benchmarks share: real 720p frames, and a way to time a call on each."""

import time
from itertools import islice

import cv2

from jsk_dl_perception.images.sources import find_sources, read


def frames_720p(video, count=100):
    (source,) = find_sources([video])
    return [cv2.resize(picture.pixels, (1280, 720)) for picture in islice(read(source), count)]


def milliseconds(call, frames):
    times = []
    for frame in frames:
        began = time.perf_counter()
        call(frame)
        times.append((time.perf_counter() - began) * 1000)
    return times
