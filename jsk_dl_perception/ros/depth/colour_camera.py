"""The colour camera's calibration, and where TF says that it was. 3D and tracking both use them."""

import threading
import time
from collections.abc import Callable

from rclpy.node import Node

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.geometry3d.camera import Camera
from jsk_dl_perception.ros.depth.calibration import CameraInfoSubscription, camera_info_topic, is_rectified
from jsk_dl_perception.ros.depth.transforms import StampedFrameId, TransformListener
from jsk_dl_perception.settings import DepthSettings
from jsk_dl_perception.tracking.camera_motion import Viewpoint

# A pose that is extrapolated over no more than this many seconds is as good as a measured one.
_MAX_EXACT_EXTRAPOLATION = 0.03
# A transform that was sent just after its image is worth waiting for, for so many seconds.
_MAX_WAIT_SECONDS = 0.05
# After a wait in vain, there is none for so many seconds, unless TF catches up.
_PAUSE_SECONDS = 10.0


class ColourCamera:
    """Subscribes to the image's calibration and to TF while `is_wanted()`. Each message calls `on_input`."""

    def __init__(
        self, node: Node, settings: DepthSettings, is_wanted: Callable[[], bool], on_input: Callable[[], None]
    ) -> None:
        image_topic = node.resolve_topic_name("image")
        self._is_rectified = is_rectified("image", image_topic, settings)
        self._on_input = on_input
        self._transform_came = threading.Event()
        # If TF is missing or always late, waiting for it would only delay 2D.
        self._next_wait_at = 0.0
        # The last image that did not wait: its size, and until when it could have.
        self._unawaited: tuple[StampedFrameId, tuple[int, int], float] | None = None
        self.transforms = TransformListener(node, is_wanted, self._on_transform)
        info_topic = settings.camera_info or camera_info_topic(image_topic)
        self._info = CameraInfoSubscription(node, info_topic, is_wanted, on_input)
        self.info_topic = self._info.topic

    def calibration(self, size: tuple[int, int]) -> tuple[Camera, str]:
        """Return the camera of such images, and its frame_id. Raises NotYetAvailableError or InputError."""
        return self._info.camera(size, self._is_rectified, "camera_info")

    def viewpoint(self, image: StampedFrameId, size: tuple[int, int]) -> Viewpoint:
        """Return where an image was taken from. Raises NotYetAvailableError or InputError."""
        camera, calibration_frame = self.calibration(size)
        frame_id = image.frame_id or calibration_frame
        fixed_frame, is_fixed_in_world = self.transforms.fixed_frame_of(frame_id)
        pose, lead = self.transforms.extrapolate(fixed_frame, StampedFrameId(frame_id, image.stamp))
        return Viewpoint(camera, pose, fixed_frame, is_fixed_in_world, is_exact=lead <= _MAX_EXACT_EXTRAPOLATION)

    def await_viewpoint(self, image: StampedFrameId, size: tuple[int, int]) -> Viewpoint | None:
        """Return where an image was taken from, or None if that is not known within a moment."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while True:
            self._transform_came.clear()
            viewpoint = self._try_viewpoint(image, size)
            if viewpoint and viewpoint.is_exact:
                return viewpoint
            now = time.monotonic()
            if now < self._next_wait_at:
                self._unawaited = (image, size, deadline)
                return viewpoint
            if now >= deadline or not self._transform_came.wait(deadline - now):
                self._next_wait_at = now + _PAUSE_SECONDS
                return viewpoint

    def update_subscriptions(self, settings: DepthSettings) -> None:
        """Subscribe or unsubscribe now, as needed."""
        if settings.target_frame:
            self.transforms.needs_dynamic = True
        self.transforms.update_subscription()
        self._info.update()

    def close(self) -> None:
        """Unsubscribe for good."""
        self.transforms.close()
        self._info.close()

    def _try_viewpoint(self, image: StampedFrameId, size: tuple[int, int]) -> Viewpoint | None:
        """Return an image's viewpoint, or None. An exact one shows that TF is worth waiting for."""
        try:
            viewpoint = self.viewpoint(image, size)
        except DetectorError:
            return None
        if viewpoint.is_exact:
            self._next_wait_at = 0.0
            self._unawaited = None
        return viewpoint

    def _on_transform(self) -> None:
        self._transform_came.set()
        if unawaited := self._unawaited:
            image, size, deadline = unawaited
            if time.monotonic() < deadline:
                self._try_viewpoint(image, size)
        self._on_input()
