"""What 3D needs beside a frame's boxes: its depth image, matched by stamp, the calibrations and the transforms.

Stamps are in nanoseconds. message_filters is not used: it would hold colour frames back until their depth came, and the
last pair until a later one did.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

from rclpy.node import Node
from sensor_msgs.msg import Image

from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.geometry3d.camera import Camera, Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from jsk_dl_perception.images.depth import Depth
from jsk_dl_perception.ros.depth.calibration import CameraInfoSubscription, camera_info_topic, is_rectified
from jsk_dl_perception.ros.depth.colour_camera import ColourCamera
from jsk_dl_perception.ros.depth.transforms import StampedFrameId, tf2_name
from jsk_dl_perception.ros.inputs.subscription import ImageSubscription, NotYetAvailableError
from jsk_dl_perception.ros.messages import RawMessage, read_depth, read_stamp
from jsk_dl_perception.settings import DepthSettings
from jsk_dl_perception.stamps import MAX_LATENESS, RewindDetector

# Depth that comes before its colour image waits for it. Large frames wait in smaller numbers.
_MAX_WAITING_FRAMES = 30
_MIN_WAITING_FRAMES = 3
_MAX_WAITING_BYTES = 64 << 20

# After so long without a depth image, the nearest so far is used. So the last frame needs no successor.
_QUIET_SECONDS = 0.2
# It is also used so long after the frame arrived, though older depth images still come.
_MAX_MATCH_SECONDS = 4 * _QUIET_SECONDS


class StampedDepth(NamedTuple):
    """A depth image that has not been decoded, and its stamp."""

    stamp: int
    message: RawMessage


@dataclass(eq=False)
class DepthMatch:
    """The depth image nearest to one colour image so far. It is kept however long that image's detection takes."""

    #: The colour image's stamp, and when it arrived on the steady clock.
    stamp: int
    received_at: float
    nearest: StampedDepth | None = None
    #: No nearer depth can come, since one has come that is not older than the image.
    is_final: bool = False
    #: All that 3D needs, if it was there while the image was still being detected.
    view: DepthView | None = None

    def offer(self, depth: StampedDepth) -> None:
        """Take this depth image if it is the nearest."""
        stamp_gap, arrival_gap = self._gaps(depth)
        # Without stamps, only their arrival says that two images belong together.
        if depth.stamp == self.stamp == 0 and arrival_gap > MAX_LATENESS * 1e-9:
            return
        if self.nearest is None or (stamp_gap, arrival_gap) < self._gaps(self.nearest):
            self.nearest = depth
            self.view = None
        # One that is far ahead may be the last before a rewind.
        if 0 <= depth.stamp - self.stamp <= MAX_LATENESS:
            self.is_final = True

    def _gaps(self, depth: StampedDepth) -> tuple[int, float]:
        return abs(depth.stamp - self.stamp), abs(depth.message.received_at - self.received_at)


class DepthSynchronizer:
    """Offers each depth image to the colour images that are in progress, and keeps recent ones for those to come."""

    def __init__(self) -> None:
        # It guards the matches too.
        self._lock = threading.Lock()
        self._recent: deque[StampedDepth] = deque(maxlen=_MAX_WAITING_FRAMES)
        # A match leaves this set when its frame is finished or dropped.
        self._matches: WeakSet[DepthMatch] = WeakSet()
        self._rewinds = RewindDetector()

    def add_depth(self, message: RawMessage) -> None:
        """Take a depth image."""
        stamp = read_stamp(message.data)
        if stamp is None:
            return
        depth = StampedDepth(stamp, message)
        with self._lock:
            if self._rewinds.update(stamp):
                self._recent.clear()
            self._recent.append(depth)
            while len(self._recent) > max(_MIN_WAITING_FRAMES, _MAX_WAITING_BYTES // len(message.data)):
                self._recent.popleft()
            for match in self._matches:
                match.offer(depth)

    def start_matching(self, stamp: int, received_at: float) -> DepthMatch:
        """Return a colour image's match, which improves as depth images come."""
        match = DepthMatch(stamp, received_at)
        with self._lock:
            for depth in self._recent:
                match.offer(depth)
            self._matches.add(match)
        return match

    def read(self, match: DepthMatch) -> tuple[StampedDepth | None, bool]:
        """Return a match's `nearest` and `is_final` as of one moment. Any thread may call it."""
        with self._lock:
            return match.nearest, match.is_final

    def keep_view(self, match: DepthMatch, depth: StampedDepth, view: DepthView) -> None:
        """Give a match the view that was made from this depth image, unless it has found a nearer one meanwhile."""
        with self._lock:
            if match.nearest is depth:
                match.view = view

    def rewind(self, stamp: int) -> None:
        """Forget what came before the colour images went back to this stamp. Depth that went back first is kept."""
        with self._lock:
            self._matches.clear()
            if self._rewinds.would_rewind(stamp):
                self._recent.clear()


class NoMatchingDepthError(DetectorError):
    """Depth images come, but none was taken with this frame."""


class _DecodedDepth(NamedTuple):
    message: RawMessage
    metres: Depth
    frame_id: str


class DepthInputs:
    """Subscribes to depth and its calibration while `is_wanted()`, and calls `on_input` for each of their messages."""

    def __init__(
        self,
        node: Node,
        settings: DepthSettings,
        colour: ColourCamera,
        is_wanted: Callable[[], bool],
        on_input: Callable[[], None],
    ) -> None:
        assert settings.depth
        self._logger = node.get_logger()
        self._colour = colour
        self._on_input = on_input
        self._last_decoded: _DecodedDepth | None = None
        self.synchronizer = DepthSynchronizer()
        self.depth = ImageSubscription(node, settings.depth, self._on_depth, is_wanted)
        self._depth_is_rectified = is_rectified("depth", self.depth.topic, settings)
        self._depth_info_is_given = bool(settings.depth_camera_info)
        depth_info_topic = settings.depth_camera_info or camera_info_topic(self.depth.topic)
        self._depth_info = None
        # The colour camera's calibration is never taken for another camera's by guess.
        if self._depth_info_is_given or depth_info_topic != colour.info_topic:
            self._depth_info = CameraInfoSubscription(node, depth_info_topic, is_wanted, on_input)
        self._subscriptions = [each for each in (self._depth_info, self.depth) if each]

    def update_subscriptions(self) -> None:
        """Subscribe or unsubscribe now, as needed."""
        for subscription in self._subscriptions:
            subscription.update()

    def gather_early(self, match: DepthMatch, frame_id: str, size: tuple[int, int], settings: DepthSettings) -> None:
        """Do for an image what needs no detections, if its inputs have come. Its 3D boxes are then out sooner."""
        nearest, is_final = self.synchronizer.read(match)
        # A compressed depth image takes longer to decode than a GPU takes to detect.
        if not (is_final and nearest and nearest.message.message_type is Image):
            return
        # What fails here is tried again later, and reported then.
        with suppress(Exception):
            view = self.gather(match, frame_id, size, settings)
            _ = view.registration
            self.synchronizer.keep_view(match, nearest, view)

    def gather(self, match: DepthMatch, frame_id: str, size: tuple[int, int], settings: DepthSettings) -> DepthView:
        """Return what is needed to locate the boxes of a colour image with this frame_id and size.

        Raises NotYetAvailableError for what is worth waiting for, NoMatchingDepthError if the image has no depth, and
        InputError for an input that cannot be used.
        """
        if view := match.view:
            return view
        transforms = self._colour.transforms
        camera, calibration_frame = self._colour.calibration(size)
        image = StampedFrameId(frame_id or calibration_frame, match.stamp)
        target_frame = settings.target_frame or ""
        image_to_target = Pose()
        if target_frame:
            image_to_target = transforms.lookup(StampedFrameId(target_frame, match.stamp), image)

        nearest = self._matched_depth(match, settings.depth_tolerance)
        depth = self._decode(nearest.message)
        in_other_frame = _are_different_frames(depth.frame_id, image.frame_id)
        if in_other_frame and calibration_frame == depth.frame_id:
            raise InputError(
                f"{self._colour.info_topic} is for the depth's frame {depth.frame_id!r}; "
                "camera_info must be the image's"
            )
        depth_camera = self._depth_camera(depth, image.frame_id)
        # The camera may have turned between the two stamps.
        depth_source = StampedFrameId(depth.frame_id if in_other_frame else image.frame_id, nearest.stamp)
        depth_to_image = transforms.lookup(image, depth_source, fixed_frame=target_frame)
        depth_image = DepthImage(depth.metres, depth_camera, depth_to_image)
        return DepthView(camera, depth_image, image_to_target, settings.min_depth, settings.max_depth)

    def close(self) -> None:
        """Unsubscribe for good."""
        for subscription in self._subscriptions:
            subscription.close()

    def _on_depth(self, message: RawMessage) -> None:
        self.synchronizer.add_depth(message)
        self._on_input()

    def _matched_depth(self, match: DepthMatch, tolerance: float) -> StampedDepth:
        """Return a colour image's depth image, once no nearer one is worth waiting for."""
        nearest, is_final = self.synchronizer.read(match)
        if nearest is None:
            raise NotYetAvailableError(f"no depth image has come on {self.depth.topic}")
        gap = abs(nearest.stamp - match.stamp) * 1e-9
        if gap > tolerance:
            side = "later" if nearest.stamp > match.stamp else "earlier"
            reason = f"the nearest stamp on {self.depth.topic} is {gap:.3f} s {side}; depth_tolerance is {tolerance:g}"
            raise NoMatchingDepthError(reason) if is_final else NotYetAvailableError(reason)
        quiet_at = max(match.received_at, self.depth.silent_since) + _QUIET_SECONDS
        if not is_final and time.monotonic() < min(quiet_at, match.received_at + _MAX_MATCH_SECONDS):
            raise NotYetAvailableError("a nearer depth image may still come")
        return nearest

    def _decode(self, message: RawMessage) -> _DecodedDepth:
        """Decode a depth image. The last is kept, since a frame may be tried again, and frames may share one."""
        # Two threads call this.
        decoded = self._last_decoded
        if decoded is None or decoded.message is not message:
            metres, header = read_depth(message)
            decoded = self._last_decoded = _DecodedDepth(message, metres, header.frame_id)
        return decoded

    def _depth_camera(self, depth: _DecodedDepth, image_frame: str) -> Camera | None:
        """Return the depth image's own camera, or None if it is aligned to the colour image."""
        in_other_frame = _are_different_frames(depth.frame_id, image_frame)
        if self._depth_info and (in_other_frame or self._depth_info_is_given or self._depth_info.has_message):
            height, width = depth.metres.shape
            camera, _ = self._depth_info.camera((width, height), self._depth_is_rectified, "depth_camera_info")
            return camera
        if in_other_frame:
            raise InputError(
                f"the depth is in frame {depth.frame_id!r} and the image in {image_frame!r}; set depth_camera_info"
            )
        # Nothing in the messages can show whether it is.
        self._logger.info(f"{self.depth.topic} has no camera_info, so it is taken to be aligned", once=True)
        return None


def _are_different_frames(first: str, second: str) -> bool:
    """Return whether two frame_ids differ. An empty one may stand for any frame."""
    return bool(first and second) and tf2_name(first) != tf2_name(second)
