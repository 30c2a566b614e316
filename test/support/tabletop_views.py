"""The tabletop ray tracer's images as the package's detections and depth views, and the errors of upright boxes."""

from dataclasses import replace

import cv2
import numpy as np

from jsk_dl_perception import Detections
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from jsk_dl_perception.images.depth import unpack_depth
from jsk_dl_perception.masks import PackedMasks
from support.calibrations import camera
from support.scenes import Lens, bounding_box
from support.tabletop import Box, Cylinder, Sphere, Viewpoint, trace

#: The height of the table.
TABLE = 0.72
NOISE = 0.002
#: Where a depth camera that is not aligned sits, in the colour camera's frame.
BESIDE = (-0.059, 0.0, 0.0)


def detections(*masks, with_masks=True, grow=0):
    """Return a detection for each mask, after growing or shrinking it by so many pixels all round."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * abs(grow) + 1,) * 2)
    masks = np.array([(cv2.dilate if grow > 0 else cv2.erode)(mask.view(np.uint8), kernel) for mask in masks])
    return Detections(
        np.array([bounding_box(mask[..., None]) for mask in masks]),
        np.ones(len(masks), "f4"),
        np.zeros(len(masks), "i4"),
        ["object"] * len(masks),
        packed_masks=PackedMasks.from_full(masks) if with_masks else None,
    )


def as_millimetres(metres):
    """Return the arguments of `unpack_depth` for a 16UC1 image."""
    height, width = metres.shape
    return np.round(metres * 1000).clip(0, 65535).astype("<u2").tobytes(), "16UC1", width, height, 2 * width, False


def moved(eye, offset):
    """Return a viewpoint that is shifted along its own axes."""
    shift = eye.matrix @ offset
    return replace(eye, position=tuple(eye.position + shift), target=tuple(eye.target + shift))


def look(eye, *solids, lens=Lens(), depth_lens=None, ground=TABLE, noise=NOISE, seed=0):  # noqa: B008
    """Return the colour camera's image, and a view in whole millimetres with the world as its target frame.

    With `depth_lens`, the depth is another camera's.
    """
    image = depth_image = trace(lens, eye, *solids, ground=ground, noise=noise, seed=seed)
    if depth_lens:
        depth_image = trace(depth_lens, moved(eye, BESIDE), *solids, ground=ground, noise=noise, seed=seed)
    depth = DepthImage(unpack_depth(*as_millimetres(depth_image.metres)))
    if depth_lens:
        depth = replace(depth, camera=camera(depth_lens), pose=Pose(translation=BESIDE))
    return image, DepthView(camera(lens), depth, Pose(eye.quaternion, eye.position))


def random_scene(random, kind):
    """Return a `can`, a `box` or a `ball` on the table, and a viewpoint from 20 to 70 degrees above its middle."""
    base = (*random.uniform(-1, 1, 2), TABLE)
    if kind == "can":
        solid = Cylinder(base, random.uniform(0.025, 0.06), random.uniform(0.04, 0.2))
    elif kind == "box":
        solid = Box(base, tuple(random.uniform((0.08, 0.04, 0.03), (0.22, 0.14, 0.2))), random.uniform(0, 180))
    else:
        solid = Sphere(base, random.uniform(0.025, 0.11))
    distance = random.uniform(0.6, 1.2)
    eye = Viewpoint.above(solid.centre, distance, random.uniform(20, 70), random.uniform(0, 360))
    off_centre = eye.matrix @ (*(distance * random.uniform(-0.17, 0.17, 2)), 0)
    return solid, Viewpoint(
        eye.position, tuple(eye.target + off_centre), roll=random.choice([0, random.uniform(0, 360)])
    )


def upright_errors(located, solid, row=0):
    """Return the distance between the centres, the largest error of a side, and that of a box's yaw in degrees."""
    _, _, z, w = located.rotations_3d[row]
    turn = np.degrees(2 * np.arctan2(z, w)) - getattr(solid, "yaw", 0)
    quarters = np.round(turn / 90)
    sizes = located.sizes_3d[row, [1, 0, 2] if quarters % 2 else [0, 1, 2]]
    yaw_error = abs(turn - 90 * quarters) if isinstance(solid, Box) else 0
    return np.linalg.norm(located.centres_3d[row] - solid.centre), np.abs(sizes - solid.size).max(), yaw_error


def with_finger(view, box, shape, share, gap, quarter_turns=0):
    """Return the view with a finger over a share of a box, `gap` before all that is in it, and the finger's pixels."""
    metres = view.depth.metres[:, :]
    left, top, right, bottom = box.astype(int)
    rows, columns = np.ogrid[: len(metres), : metres.shape[1]]
    u = (columns + 0.5 - left) / (right - left)
    v = (rows + 0.5 - top) / (bottom - top)
    for _ in range(quarter_turns):
        u, v = v, 1 - u
    covered = {
        "side": (u < share) & np.isfinite(v),
        "across": (abs(u - 0.5) < share / 2) & np.isfinite(v),
        "tip": (abs(u - 0.5) < share / 1.4) & (v < 0.7),
        "diagonal": abs(u - v) < 1 - (1 - share) ** 0.5,
    }[shape]
    metres[covered] = metres[top:bottom, left:right].min() - gap
    return replace(view, depth=DepthImage(metres)), covered


def person(x, y):
    """Return the solids of a person of 1.75 m who stands on z = 0 and faces along x."""
    legs = [Cylinder((x, y + side, 0), 0.07, 0.85) for side in (-0.1, 0.1)]
    arms = [Cylinder((x, y + side, 0.8), 0.045, 0.65) for side in (-0.24, 0.24)]
    return [*legs, *arms, Box((x, y, 0.85), (0.24, 0.38, 0.68)), Sphere((x, y, 1.53), 0.11)]
