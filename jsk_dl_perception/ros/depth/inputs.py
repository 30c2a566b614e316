"""What 3D needs beside a frame's boxes: its depth image, the calibrations and the transforms."""

import time
from collections.abc import Callable

from rclpy.node import Node
from std_msgs.msg import Header

from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.geometry3d.boxes3d import DepthImage, DepthView
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.images.depth import Depth
from jsk_dl_perception.ros.depth.camera_info import InfoInput, beside, named_rectified
from jsk_dl_perception.ros.depth.synchronizer import Claim, DepthPairing
from jsk_dl_perception.ros.depth.transforms import NotYetError, Transforms
from jsk_dl_perception.ros.inputs.image import ImageInput
from jsk_dl_perception.ros.inputs.subscription import Arrival
from jsk_dl_perception.ros.messages import read_depth
from jsk_dl_perception.settings import NodeSettings

# After so long without a depth image, the nearest so far is used. So the last frame needs no successor.
_QUIET_SECONDS = 0.2


class UnpairedError(DetectorError):
    """Depth images come, but none was taken with this frame."""


class DepthInputs:
    """The subscriptions. `on_news` is called when any has a message."""

    def __init__(
        self, node: Node, settings: NodeSettings, awake: Callable[[], bool], on_news: Callable[[], None]
    ) -> None:
        self._logger = node.get_logger()
        self._on_news = on_news
        self.pairing = DepthPairing()
        self._decoded: tuple[Arrival, Depth, str] | None = None
        assert settings.depth
        self.depth = ImageInput(node, settings.depth, self._take, awake)
        self.transforms = Transforms(node, awake, on_news)
        image = node.resolve_topic_name("image")
        said = settings.rectified
        self._rectified = {
            name: named_rectified(topic) if said == "auto" else said in (name, "both")
            for name, topic in (("image", image), ("depth", self.depth.topic))
        }
        self._info = InfoInput(node, settings.camera_info or beside(image), awake, on_news)
        self._depth_info_given, guess = bool(settings.depth_camera_info), beside(self.depth.topic)
        self._depth_info = None
        # The colour camera's calibration is never taken for another camera's by guess.
        if self._depth_info_given or guess != self._info.topic:
            self._depth_info = InfoInput(node, settings.depth_camera_info or guess, awake, on_news)
        self._followers = [each for each in (self._info, self._depth_info, self.depth) if each]

    def follow(self, settings: NodeSettings) -> None:
        """Subscribe or unsubscribe now."""
        self.transforms.needs_moving |= bool(settings.target_frame)
        for follower in (self.transforms.moving, *self._followers):
            follower.follow()

    def _take(self, arrival: Arrival) -> None:
        self.pairing.add(arrival)
        self._on_news()

    def gather(self, claim: Claim, header: Header, size: tuple[int, int], settings: NodeSettings) -> DepthView:
        """Raises NotYetError for what is worth waiting for."""
        camera, calibrated_frame = self._info.camera(size, self._rectified["image"], "camera_info")
        colour = (header.frame_id or calibrated_frame, claim.stamp)
        target = settings.target_frame
        to_target = self.transforms.pose((target, claim.stamp), colour) if target else Pose()
        arrival, stamp = self._paired(claim, settings.depth_tolerance)
        if not self._decoded or self._decoded[0] is not arrival:
            self._decoded = arrival, *read_depth(arrival.data, arrival.kind)
        _, metres, frame = self._decoded
        apart = bool(frame and colour[0]) and frame.lstrip("/") != colour[0].lstrip("/")
        if apart and calibrated_frame == frame:
            raise InputError(f"{self._info.topic} is for the depth's frame {frame!r}; camera_info must be the image's")
        its_own = None
        if self._depth_info and (apart or self._depth_info_given or self._depth_info.has_come):
            its_size = metres.shape[1], metres.shape[0]
            its_own, _ = self._depth_info.camera(its_size, self._rectified["depth"], "depth_camera_info")
        elif apart:
            raise InputError(f"the depth is in frame {frame!r} and the image in {colour[0]!r}; set depth_camera_info")
        if not its_own:
            # Nothing in the messages can show whether it is.
            self._logger.info(f"{self.depth.topic} has no camera_info, so it is taken to be aligned", once=True)
        # The camera may have turned between the two stamps.
        pose = self.transforms.pose(colour, (frame if apart else colour[0], stamp), target or "")
        return DepthView(camera, DepthImage(metres, its_own, pose), to_target)

    def _paired(self, claim: Claim, tolerance: float) -> tuple[Arrival, int]:
        with self.pairing.lock:
            depth = claim.depth
            stamp = claim.depth_stamp
            gap = claim.gap
            settled = claim.settled
        if depth is None:
            raise NotYetError(f"no depth image has come on {self.depth.topic}")
        if gap > tolerance:
            side = "later" if stamp > claim.stamp else "earlier"
            reason = f"the nearest stamp on {self.depth.topic} is {gap:.3f} s {side}; depth_tolerance is {tolerance:g}"
            raise UnpairedError(reason) if settled else NotYetError(reason)
        now = time.monotonic()
        if not settled and now < min(
            max(claim.at, self.depth.heard_at) + _QUIET_SECONDS, claim.at + 4 * _QUIET_SECONDS
        ):
            raise NotYetError("a nearer depth image may still come")
        return depth, stamp

    def close(self) -> None:
        """Unsubscribe for good."""
        self.transforms.close()
        for follower in self._followers:
            follower.close()
