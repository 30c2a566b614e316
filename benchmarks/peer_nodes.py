"""The nodes that through_ros.py and cameras.py compare with. Without a model it only echoes each frame's header.

python benchmarks/peer_nodes.py NAMESPACE [ULTRALYTICS_MODEL BITS] [--best-effort]
"""

import argparse
import os
from contextlib import suppress
from functools import partial

import numpy as np
import rclpy
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

from jsk_dl_perception.ros.discovery import finding_all_local_processes


def echo(data):
    """Return the least that a node can send: the frame's serialised header, and an empty list."""
    # The byte order and the stamp take 12 bytes. Then comes the length of the frame_id.
    end = 16 + int.from_bytes(data[12:16], "little")
    return data[:end] + bytes(-end % 4 + 4)


def detect(predict, image):
    """Return an Image's Detection2DArray, built as a plain rclpy node would."""
    (result,) = predict(np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3))
    found = Detection2DArray(header=image.header)
    for left, top, right, bottom, score, class_id in result.boxes.data.tolist():
        detection = Detection2D(header=image.header, results=[ObjectHypothesisWithPose()])
        hypothesis = detection.results[0].hypothesis
        box = detection.bbox
        hypothesis.class_id = result.names[int(class_id)]
        hypothesis.score = score
        box.center.position.x = (left + right) / 2
        box.center.position.y = (top + bottom) / 2
        box.size_x = right - left
        box.size_y = bottom - top
        found.detections.append(detection)
    return found


def main(namespace, weights, bits, best_effort):
    answer = echo
    if weights:
        os.environ["YOLO_OFFLINE"] = "true"
        import ultralytics

        answer = partial(detect, partial(ultralytics.YOLO(weights).predict, quantize=int(bits), verbose=False))
    rclpy.init()
    with finding_all_local_processes():
        node = rclpy.create_node("detector", namespace=namespace)
    results = node.create_publisher(Detection2DArray, "~/detections", 10)
    qos = qos_profile_sensor_data if best_effort else 5
    node.create_subscription(Image, "image", lambda image: results.publish(answer(image)), qos, raw=not weights)
    with suppress(KeyboardInterrupt):
        rclpy.spin(node)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("namespace")
    parser.add_argument("weights", nargs="?")
    parser.add_argument("bits", nargs="?", default=32)
    parser.add_argument("--best-effort", action="store_true")
    main(**vars(parser.parse_args()))
