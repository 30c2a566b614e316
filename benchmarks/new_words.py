"""How soon a node finds new words after `label_names` is set, and whether a frame is lost meanwhile.

    scripts/env python benchmarks/new_words.py video.avi owlvit-base-patch32

A camera sends 720p frames at 30 Hz. Each change has phrases that the worker has not encoded before. Its time runs from
the request to the arrival of the first result with the new words, so it includes the wait for the camera's next frame.
The exit status is 1 if a change takes over 200 ms, or a frame gets no result.
"""

import argparse
import sys
import tempfile
import threading
import time
from itertools import count, cycle
from pathlib import Path

import numpy as np
from frames import frames_720p, keep_ros_local
from rcl_interfaces.srv import SetParameters
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.models.names import BUILT_IN_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.detector_node import parameter_messages, set_parameters
from support.ros import Peer, header, image, labels

MAX_MILLISECONDS = 200
PAUSE_SECONDS = 0.2


def send_frames(camera, messages, rate, sent, stop):
    started = time.monotonic()
    for number, message in zip(count(1), cycle(messages)):
        if stop.wait(started + number / rate - time.monotonic()):
            return
        message.header = header(number)
        camera.publish(serialize_message(message))
        sent.append(number)


def milliseconds_of_change(peer, client, arrivals, words):
    first = len(arrivals)
    started = time.monotonic()
    response = client.call_async(SetParameters.Request(parameters=parameter_messages(label_names=words)))
    peer.until(response.done)
    assert response.result().results[0].successful, response.result()
    times = peer.until(lambda: [at for at, result in arrivals[first:] if labels(result)[0] in words])
    return (times[0] - started) * 1000


def measure(peer, options):
    names = BUILT_IN_NAMES["coco"]
    # With no threshold, every result shows which words it is for.
    settings = {"score_thresh": 0, "max_detections": 10, "cpu_fallback": "false"}
    peer.run(model=options.model, device=options.device, label_names="a person", **settings)
    messages = [image(pixels) for pixels in frames_720p(options.video, 10)]
    camera = peer.create_publisher(Image, "image", 10)
    peer.connect(camera, peer.listen(Detection2DArray, "detector/detections"), messages[0])
    arrivals = []
    peer.create_subscription(
        Detection2DArray, "detector/detections", lambda result: arrivals.append((time.monotonic(), result)), 100
    )
    client = peer.create_client(SetParameters, "detector/set_parameters")
    set_parameters(peer, max_detections=10)
    peer.spin(1)

    sent = []
    stop = threading.Event()
    sender = threading.Thread(target=send_frames, args=(camera, messages, options.rate, sent, stop))
    sender.start()
    slowest = 0
    try:
        for size_index, size in enumerate(options.sizes):
            times = []
            for change in range(options.changes):
                # A letter stands where an article would, and sets these apart from all earlier ones.
                letter = chr(ord("a") + (size_index * options.changes + change) % 26)
                words = [f"{letter} {name}" for name in names[change:] + names[:change]][:size]
                peer.spin(PAUSE_SECONDS)
                times.append(milliseconds_of_change(peer, client, arrivals, words))
            print(f"{size:3} new phrases: median {np.median(times):4.0f} ms, at most {max(times):4.0f} ms", flush=True)
            slowest = max(slowest, *times)
    finally:
        stop.set()
        sender.join()
    peer.spin(1 + 2 / options.rate)
    lost = set(sent) - {result.header.stamp.sec for _, result in arrivals}
    print(f"{len(lost)} of {len(sent)} frames got no result")
    return int(slowest > MAX_MILLISECONDS or bool(lost))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10, 80], help="How many phrases a change has.")
    parser.add_argument("--changes", type=int, default=8, help="For each size; 26 at most in all.")
    options = parser.parse_args()
    keep_ros_local()
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(Path(folder))
        try:
            return measure(peer, options)
        finally:
            peer.close()


if __name__ == "__main__":
    sys.exit(main())
