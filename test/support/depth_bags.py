"""Records of a colour and depth camera that turns and drives toward a red board, for the writers in `bags`."""

import numpy as np

from jsk_dl_perception.datasets.bags.messages import make_header, make_message
from support import bags
from support.depth_codecs import RAW_ENCODINGS, compressed_depth, raw_depth
from support.scenes import Board, Lens, render

COLOUR = "/camera/color/image_raw"
COLOUR_INFO = "/camera/color/camera_info"
DEPTH = "/camera/depth/image_raw"
DEPTH_INFO = "/camera/depth/camera_info"
LENS = Lens((160, 160), focal_length=160.0)
DEPTH_LENS = Lens((120, 90), focal_length=70.0)
BOARD = Board((0.0, 0.0, 2.0), size=(0.6, 0.6))
#: The depth camera is so far below the colour camera, and so far behind it.
DEPTH_OFFSET = (0.0, 0.05, -0.2)


def pose(at):
    """Return the colour camera's place in `odom` at a stamp, and its angle about y. It turns at 0.5 rad/s."""
    seconds = (at - bags.START) * 1e-9
    return np.array([0, 0, 0.5 * seconds]), 0.5 * seconds - 0.2


def on_board(at, pixel):
    """Return the point in `odom` at which the ray through a pixel meets the board's plane."""
    place, angle = pose(at)
    x = (pixel[0] - 0.5 - LENS.k[2]) / LENS.k[0]
    y = (pixel[1] - 0.5 - LENS.k[5]) / LENS.k[4]
    ray = np.array([x * np.cos(angle) + np.sin(angle), y, np.cos(angle) - x * np.sin(angle)])
    return place + ray * (BOARD.centre[2] - place[2]) / ray[2]


def camera_info(lens, at=0, frame_id="camera"):
    region = make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    matrices = (np.array(lens.d, float), np.array(lens.k), np.zeros(9), np.zeros(12))
    header = make_header(at, frame_id)
    return make_message("sensor_msgs/CameraInfo", header, *lens.size[::-1], lens.model, *matrices, 0, 0, region)


def transform(translation=(0, 0, 0), angle=0.0):
    """Return a Transform that turns about y."""
    rotation = make_message("geometry_msgs/Quaternion", 0.0, np.sin(angle / 2), 0.0, np.cos(angle / 2))
    return make_message("geometry_msgs/Transform", make_message("geometry_msgs/Vector3", *translation), rotation)


def tf(parent, child, at=0, translation=(0, 0, 0), angle=0.0):
    header = make_header(at, parent)
    stamped = make_message("geometry_msgs/TransformStamped", header, child, transform(translation, angle))
    return make_message("tf2_msgs/TFMessage", [stamped])


def colour(numbers, topic=COLOUR):
    records = []
    for at in map(bags.stamp, numbers):
        place, angle = pose(at)
        pixels, _ = render(LENS, BOARD, place=place, angle=angle)
        records.append((topic, at + bags.LAG, bags.image(pixels, at)))
    return records


def depth(stamps, depth_format="16UC1", topic=DEPTH, lag=0):
    records = []
    for at in stamps:
        place, angle = pose(at)
        _, down, forward = DEPTH_OFFSET
        place = place + np.array([forward * np.sin(angle), down, forward * np.cos(angle)])
        _, metres = render(DEPTH_LENS, BOARD, place=place, angle=angle)
        if depth_format in RAW_ENCODINGS:
            message = bags.image(raw_depth(metres, depth_format), at, "depth", depth_format)
        else:
            message = bags.compressed(compressed_depth(metres, depth_format), at, "depth", depth_format)
        records.append((topic, at + lag, message))
    return records


def motion(frames, lag=0):
    """Return /tf from `odom` to `head`: the base drives at 200 Hz, and the head turns at 5 Hz, between the frames."""
    records = []
    for at in range(bags.stamp(-1), bags.stamp(frames + 1), 5 * 10**6):
        records.append(("/tf", at + lag, tf("odom", "base", at, translation=pose(at)[0])))
    for at in range(bags.stamp(-1) + bags.PERIOD // 2, bags.stamp(frames + 2), 2 * bags.PERIOD):
        records.append(("/tf", at + lag, tf("base", "head", at, angle=pose(at)[1])))
    return records


def run(frames=8, depth_format="16UC1", depth_topic=DEPTH):
    """Return a whole recording. Its inputs are recorded later than its images, and one calibration long before."""
    end = bags.stamp(frames + 20)
    return [
        *colour(range(frames)),
        *depth([bags.stamp(n) - 10**7 for n in range(frames)], depth_format, depth_topic, lag=2 * bags.LAG),
        *motion(frames, lag=3 * bags.LAG),
        (COLOUR_INFO, 1, camera_info(LENS)),
        (DEPTH_INFO, end, camera_info(DEPTH_LENS, frame_id="depth")),
        ("/tf_static", 1, tf("head", "camera")),
        ("/tf_static", end, tf("camera", "depth", translation=DEPTH_OFFSET)),
    ]
