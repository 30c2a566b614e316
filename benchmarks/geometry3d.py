"""The speed of 3D boxes and points, and the errors of upright boxes, in ray-traced scenes.

    scripts/env python benchmarks/geometry3d.py speed
    scripts/env python benchmarks/geometry3d.py accuracy --scenes 100

speed: the least of 100 processor times for ten objects in a 1280x720 image, from the bytes of a 16UC1 depth image on.
accuracy: random cans, boxes and balls, 0.6 to 1.2 m away and 20 to 70 degrees below, with 2 mm of depth noise.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.points import object_points
from jsk_dl_perception.geometry3d.upright import locate_upright
from jsk_dl_perception.images.depth import unpack_depth

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.scenes import BARREL, Lens
from support.tabletop import Box, Cylinder, Sphere, Viewpoint
from support.tabletop_views import TABLE, as_millimetres, detections, look, random_scene, upright_errors

DEPTH_LENS = Lens((848, 480), 425.0)
# Of the centre and of a side in metres, and of the yaw in degrees.
LIMITS = (0.01, 0.015, 5)
#: The cameras, and by how many pixels the boxes and masks are too large.
CONDITIONS = {
    "exact": ({}, 0),
    "3 px too large": ({}, 3),
    "3 px too small": ({}, -3),
    "barrel lens": ({"lens": BARREL}, 0),
    "unaligned depth": ({"depth_lens": DEPTH_LENS}, 0),
}


def ten_objects():
    bases = [(x, y, TABLE) for x in (-0.14, 0.14) for y in np.linspace(-0.4, 0.4, 5)]
    cans = [Cylinder(base, 0.033, 0.12) for base in bases[::3]]
    boxes = [Box(base, (0.1, 0.06, 0.12), 30) for base in bases[1::3]]
    return cans + boxes + [Sphere(base, 0.05) for base in bases[2::3]]


def milliseconds(function, found, view):
    """Return the least processor time of reading a frame's depth and calling a function on it."""
    message = as_millimetres(view.depth.metres[:, :])
    times = []
    for _ in range(100):
        began = time.thread_time()
        function(found, replace(view, depth=replace(view.depth, metres=unpack_depth(*message))))
        times.append(time.thread_time() - began)
    return 1000 * min(times)


def speed():
    print("| Depth | Lens | Masks | Surface boxes | Upright boxes | Points |\n|---|---|---|---|---|---|")
    eye = Viewpoint.above((0, 0, TABLE), 0.95, 45)
    for depth, depth_lens in (("aligned", None), ("848x480, unaligned", DEPTH_LENS)):
        for lens, distortion in (("plain", ()), ("barrel", BARREL.d)):
            image, view = look(eye, *ten_objects(), lens=Lens((1280, 720), 910.0, distortion), depth_lens=depth_lens)
            for masks in ("no", "yes"):
                found = detections(*map(image.mask, range(10)), with_masks=masks == "yes")
                times = [milliseconds(each, found, view) for each in (locate_boxes, locate_upright, object_points)]
                print(f"| {depth} | {lens} | {masks} |", *(f"{each:.2f} ms |" for each in times))


def accuracy(scene_count):
    print("| Condition | Masks | Within 1 cm, 1.5 cm and 5 degrees | Centre | Size | Yaw |\n|---|---|---|---|---|---|")
    for condition, (cameras, grow) in CONDITIONS.items():
        random = np.random.default_rng(0)
        errors = {"no": [], "yes": []}
        for seed, kind in enumerate(["can", "box", "ball"] * scene_count):
            solid, eye = random_scene(random, kind)
            image, view = look(eye, solid, seed=seed, **cameras)
            for masks, results in errors.items():
                found = detections(image.mask(0), with_masks=masks == "yes", grow=grow)
                results.append(upright_errors(locate_upright(found, view), solid))
        for masks, results in errors.items():
            within = np.less(results, LIMITS).all(axis=1).sum()
            centre, size, yaw = np.max(results, axis=0)
            print(f"| {condition} | {masks} | {within} of {len(results)} |", end=" ")
            print(f"{1000 * centre:.1f} mm | {1000 * size:.1f} mm | {yaw:.1f} degrees |")
    print("The errors are the largest.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "accuracy"])
    parser.add_argument("--scenes", type=int, default=100, help="of each shape")
    arguments = parser.parse_args()
    if arguments.measure == "speed":
        speed()
    else:
        accuracy(arguments.scenes)
