"""Frames of a camera that moves: windows that pan over a picture, and ray-traced views from a robot."""

from types import SimpleNamespace

import numpy as np

from jsk_dl_perception import Detections
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.geometry3d.camera import Calibration, Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ProcessorSettings
from jsk_dl_perception.tracking import camera_motion
from support.tabletop import Viewpoint, trace


def pan_offset(frame, step, travel):
    """Return where a window is that goes to and fro over `travel` pixels, by `step` a frame, from the middle."""
    return travel - abs((travel // 2 + frame * step) % (2 * travel) - travel)


def crop_boxes(boxes, left, width):
    """Return boxes in the pixels of a window and cut to it, and which of them show at least half of their width."""
    cut = boxes - np.float32([left, 0, left, 0])
    cut[:, ::2] = cut[:, ::2].clip(0, width)
    return cut, cut[:, 2] - cut[:, 0] >= (boxes[:, 2] - boxes[:, 0]) / 2


def looking(position, yaw, pitch=0.0):
    """Return a camera at a position that is turned left by `yaw` and down by `pitch`, in radians."""
    forward = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), -np.sin(pitch)])
    return Viewpoint(tuple(position), tuple(position + forward))


class _NoModel:
    label_names = ("thing",)
    model_info = SimpleNamespace(thresholds=USUAL_THRESHOLDS)

    def detection_params(self, *_):
        return DetectionParams(0.25, 0.5, 100)


class Robot:
    """Takes ray-traced frames through tracking, 3D and the tracks' filters, as a node with depth and TF does.

    Its detections are the solids' true boxes, with `box_noise` pixels of noise.
    """

    def __init__(self, lens, box_noise=0.0, depth_noise=0.002, seed=0):
        self._lens = lens
        self._camera = Calibration("info", lens.size, lens.k, d=lens.d, model=lens.model).camera(lens.size, False)
        self._processor = FrameProcessor(_NoModel(), ProcessorSettings(track=True))
        self._box_noise = box_noise
        self._depth_noise = depth_noise
        self._random = np.random.default_rng(seed)

    def see(self, seconds, eye, *solids, ground=0.0):
        """Return the track id of each solid that is in view by its index, and the tracks' states."""
        image = trace(self._lens, eye, *solids, ground=ground, noise=self._depth_noise, seed=self._random.integers(999))
        visible = [index for index in range(len(solids)) if image.mask(index).sum() > 20]
        boxes = np.reshape([image.box(index) for index in visible], (-1, 4))
        boxes = (boxes + self._random.normal(0, self._box_noise, boxes.shape)).clip(0, self._lens.size * 2)
        count = len(visible)
        found = Detections(np.float32(boxes), np.full(count, 0.9, "f4"), np.zeros(count, "i4"), ["thing"] * count)

        view = DepthView(self._camera, DepthImage(image.metres), Pose(eye.quaternion, eye.position))
        viewpoint = camera_motion.Viewpoint(
            self._camera, view.to_target, "odom", locate=lambda some: self._processor.locate(some, view).centres_3d
        )
        tracked = self._processor.track(
            found, TimedFrame(Frame(image.pixels, "bgr8"), seconds, None, lambda: viewpoint)
        )
        motions = self._processor.filter_tracks(self._processor.locate(tracked, view), view, viewpoint, seconds)
        return dict(zip(visible, tracked.track_ids.tolist(), strict=True)), motions
