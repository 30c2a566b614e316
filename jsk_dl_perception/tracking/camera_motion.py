"""Where boxes appear once the camera has moved, by a homography of its images or by its poses in a fixed frame.

A box is carried as the middles of its left, top, right and bottom side, which is where an object touches it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Camera, Floats, Pose, at_unit_depth

# What is nearer than this to the plane of the lens, in metres, has no place in the image.
_MIN_DEPTH = 0.01
# An object of unknown depth is put so far away that only the camera's rotation moves it.
_UNKNOWN_DEPTH = 1e4
# A camera that has moved less than this, in metres and in radians, is still.
_STILL = 1e-4
# A box times this is the x and the y of each side's middle.
_TO_SIDE_MIDDLES = np.array(
    [
        (1, 0, 0.5, 0, 0, 0, 0.5, 0),
        (0, 0.5, 0, 1, 0, 0.5, 0, 0),
        (0, 0, 0.5, 0, 1, 0, 0.5, 0),
        (0, 0.5, 0, 0, 0, 0.5, 0, 1),
    ]
)
# Where x1, y1, x2 and y2 are among those eight numbers.
_SIDES = np.array([0, 3, 4, 7])


@dataclass(frozen=True)
class Viewpoint:
    """Where the camera was when it took a frame."""

    camera: Camera
    #: From its optical frame to `fixed_frame`.
    pose: Pose
    fixed_frame: str = ""
    #: False if the fixed frame may itself move, as that of a base without odometry does.
    is_fixed_in_world: bool = True
    #: False if the pose is a guess from older transforms.
    is_exact: bool = True
    #: Returns the centres [N, 3] of detections in the fixed frame, or NaN. None if the camera gives no depth.
    locate: Callable[[Detections], Floats] | None = None

    def explains_motion_from(self, before: "Viewpoint") -> bool:
        """Return whether the two poses tell how objects have moved in the image, better than the images do."""
        has_travelled = np.abs(np.subtract(self.pose.translation, before.pose.translation)).max() > _STILL
        has_turned = np.abs(self.pose.matrix - before.pose.matrix).max() > _STILL
        if not (self.is_exact and before.is_exact):
            return False
        if has_travelled:
            return self.locate is not None
        return bool(has_turned or self.is_fixed_in_world)

    def to_world(self, boxes: Floats, positions: Floats) -> Floats:
        """Return the sides' middles [N, 4, 3] in the fixed frame, at the depths of positions that may be NaN."""
        depths = self.pose.apply_inverse(positions)[:, 2]
        depths = np.where(depths > _MIN_DEPTH, depths, _UNKNOWN_DEPTH)
        pixels = _side_middles(boxes)
        # A distortion model holds only inside the frame.
        inside = np.minimum(np.maximum(pixels, 0), self.camera.size)
        rays = self.camera.unproject(inside) + (pixels - inside) / self.camera.focal_length
        rays = np.where(np.isnan(rays), (pixels - self.camera.principal_point) / self.camera.focal_length, rays)
        return self.pose.apply(at_unit_depth(rays) * depths.repeat(4)[:, None]).reshape(-1, 4, 3)

    def to_image(self, side_middles: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the boxes with these sides' middles in the fixed frame, and which of them reach into the image."""
        points = self.pose.apply_inverse(side_middles.reshape(-1, 3))
        rays = points[:, :2] / np.maximum(points[:, 2:], _MIN_DEPTH)
        lowest, highest = self.camera.field_of_view
        inside = np.minimum(np.maximum(rays, lowest), highest)
        pixels = self.camera.project(inside) + (rays - inside) * self.camera.focal_length
        # After a roll of the camera, a side's middle may be anywhere round the centre.
        middles = pixels.reshape(-1, 4, 2)
        centres = middles.sum(axis=1) / 4
        half_sizes = np.hypot(*(middles[:, 2:] - middles[:, :2]).transpose(2, 0, 1)) / 2
        boxes = np.concatenate([centres - half_sizes, centres + half_sizes], axis=1)
        in_front = (points[:, 2] > _MIN_DEPTH).reshape(-1, 4).all(axis=1)
        overlaps_image = ((boxes[:, 2:] > 0) & (boxes[:, :2] < self.camera.size)).all(axis=1)
        return boxes, np.asarray(in_front & overlaps_image)


def warp_boxes(boxes: Floats, homography: Floats, frame_size: tuple[int, int]) -> Floats:
    """Return boxes as a homography moves them. What is outside the frame moves as the nearest part of it does."""
    middles = _side_middles(boxes)
    inside = np.minimum(np.maximum(middles, 0), frame_size)
    moved = middles + cv2.perspectiveTransform(inside[None], homography)[0] - inside
    return np.asarray(moved.reshape(-1, 8)[:, _SIDES])


def _side_middles(boxes: Floats) -> Floats:
    """Return the four points of each box, as [4 * N, 2]."""
    return np.reshape(boxes @ _TO_SIDE_MIDDLES, (-1, 2))
