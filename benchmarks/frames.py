"""What the benchmarks share: real 720p frames, a way to time a call on each, and the environment of ROS."""

import os
import time
from itertools import islice

import cv2
import numpy as np

from jsk_dl_perception.images.files import find_sources, read_frames

# Calls take turns often, so that a change in the machine's speed meets all alike.
TURN = 20


def frames_720p(video, count=100):
    (source,) = find_sources([video])
    return [cv2.resize(picture.pixels, (1280, 720)) for picture in islice(read_frames(source), count)]


def milliseconds(call, frames):
    times = []
    for frame in frames:
        began = time.perf_counter()
        call(frame)
        times.append((time.perf_counter() - began) * 1000)
    return times


def take_turns(calls, frames, count):
    """Return the milliseconds that each of the named calls takes on `count` frames, after a turn that warms it up."""
    times = {name: [] for name in calls}
    for start in range(-TURN, count, TURN):
        for name, call in calls.items():
            measured = milliseconds(call, frames[start % len(frames) :][:TURN])
            times[name] += measured if start >= 0 else []
    return times


def print_beside_peers(times, peer_names):
    """Print each call's times, and its speed beside the fastest of the peers'."""
    fastest = min(np.median(times[name]) for name in peer_names)
    for name, measured in times.items():
        median, p99 = np.percentile(measured, [50, 99])
        speed = fastest / median
        print(f"{name:<42} median {median:6.2f} ms   p99 {p99:6.2f} ms   {speed:5.2f} times the peer's speed")


def keep_ros_local():
    """Keep DDS on this machine, and give this process and its children what the launch files give a node."""
    from jsk_dl_perception.ros.launch.environment import node_environment

    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ["ROS_DISTRO"] == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ.update(node_environment(os.environ))
