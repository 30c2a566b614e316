"""The flow of frames through a configured node."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rclpy.node import Node

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.ros.depth.synchronizer import Claim
from jsk_dl_perception.ros.detector.mailbox import Mailbox
from jsk_dl_perception.ros.detector.outputs import Outputs
from jsk_dl_perception.ros.diagnostics import Health
from jsk_dl_perception.ros.inputs.image import ImageInput
from jsk_dl_perception.ros.inputs.subscription import Arrival
from jsk_dl_perception.ros.inputs.timeline import Moment, Timeline
from jsk_dl_perception.ros.messages import read_serialised
from jsk_dl_perception.ros.process import ThrottledLogger, reason_of
from jsk_dl_perception.settings import NodeSettings
from jsk_dl_perception.tracking.tracker import Tracker

# A node's detector, with the settings under which it runs.


def load_detector(settings: NodeSettings, trial: Frame | None = None) -> Detector:
    """Load a model. With a `trial` frame, it has also done what such a frame needs, such as a load for its shape."""
    with ExitStack() as on_failure:
        detector = on_failure.enter_context(Detector.from_settings(settings))
        if trial:
            detector.detect(trial.pixels, trial.layout)
        on_failure.pop_all()
    return detector


@dataclass(frozen=True)
class Setup:
    """A change replaces it whole, so that no frame sees half of one."""

    processor: FrameProcessor
    settings: NodeSettings

    @classmethod
    def of(cls, detector: Detector, settings: NodeSettings, tracker: Tracker) -> "Setup":
        """Raises InputError if the settings name a class that the model does not have."""
        return cls(FrameProcessor(detector, settings, tracker, settings.priority), settings)

    @property
    def detector(self) -> Detector:
        """The processor's detector."""
        return self.processor.detector


if TYPE_CHECKING:
    from jsk_dl_perception.ros.depth.locator import Locator

_YIELD_SECONDS = 0.005


class Stream:
    """Detection has a thread of its own, so that services and newer frames are taken while a frame runs."""

    def __init__(self, node: Node, setup: Setup) -> None:
        self.setup = setup
        self.active = False
        #: The latest frame that got a result.
        self.last_frame: Frame | None = None
        self.locator: Locator | None = None
        if setup.settings.depth:
            # Imported here, since tf2 and the marker messages would slow the start of every node.
            from jsk_dl_perception.ros.depth import locator

            self.locator = locator.Locator(node, setup.settings, self._wanted)
        self.outputs = Outputs(node)
        self.health = Health()
        self._timeline = Timeline()
        self._arrived_at = 0.0
        self._mailbox: Mailbox[tuple[Arrival, Moment, Claim | None]] = Mailbox(0)
        self._publishing = threading.Lock()
        self._active_since = 0.0
        self._frame_done = threading.Event()
        self._frame_done.set()
        self.input = ImageInput(node, "image", self._receive, self.is_awake)
        self._complaints = ThrottledLogger(node.get_logger(), f"no result for a frame on {self.input.topic}")
        self.change(setup)
        threading.Thread(target=self._work, name="detect", daemon=True).start()

    def is_awake(self) -> bool:
        """Whether it takes frames now."""
        return self._wanted(lambda: self.outputs.is_heard() or bool(self.locator and self.locator.outputs.is_heard()))

    def _wanted(self, is_heard: Callable[[], bool]) -> bool:
        return self.active and (not self.setup.settings.lazy or is_heard())

    def change(self, setup: Setup) -> threading.Event:
        """Run the next frames with this. The event is set once no frame uses the last setup."""
        self.setup = setup
        settings = setup.settings
        self.health.watch(settings.model, setup.detector)
        self.outputs.describe(settings.model, setup.detector.label_names, settings.score_thresh)
        self._mailbox.limit(settings.max_rate)
        self._follow()
        return self._frame_done

    def set_active(self, active: bool) -> None:
        """Start or stop at once. A frame that came before this publishes nothing."""
        with self._publishing:
            self.active = active
            self._active_since = time.monotonic()
        if self.locator:
            self.locator.forget(self._active_since)
        self._follow()

    def _follow(self) -> None:
        if self.locator:
            self.locator.inputs.follow(self.setup.settings)
        self.input.follow()

    def close(self) -> None:
        """Stop, withdraw the topics and free the model."""
        self.set_active(False)
        self.input.close()
        self._mailbox.close()
        if self.locator:
            self.locator.close()
        self.setup.detector.close()
        self.outputs.close()

    def _receive(self, arrival: Arrival) -> None:
        moment = self._timeline.place(arrival.data, arrival.at)
        claim = self.locator.claim(moment, arrival.at) if self.locator else None
        replaced = self._mailbox.put((arrival, moment, claim), afresh=moment.rewound)
        self.health.received(replaced)
        before = self._arrived_at
        self._arrived_at = arrival.at
        # Back in the executor this thread would hold the GIL for as long as a GPU takes over the frame. Frames that
        # come thick and fast must not queue up behind it, though.
        if not replaced and arrival.at - before > 2 * _YIELD_SECONDS:
            self._mailbox.await_idle(_YIELD_SECONDS)

    def _work(self) -> None:
        while taken := self._mailbox.take():
            # It is in place before the setup is read, so `change` cannot miss a frame that has the old one.
            self._frame_done = threading.Event()
            try:
                if self._is_current(taken[0]):
                    self._process(*taken, self.setup)
            # Whatever went wrong with one frame, the next one must be served.
            except Exception as error:
                self._fail(taken[0], reason_of(error))
            self._frame_done.set()

    def _is_current(self, arrival: Arrival) -> bool:
        return self.active and arrival.at >= self._active_since

    def _process(self, arrival: Arrival, moment: Moment, claim: Claim | None, setup: Setup) -> None:
        frame, header = read_serialised(arrival.data, arrival.kind)
        found = setup.processor.process(TimedFrame(frame, moment.seconds, moment.era))
        with self._publishing:
            if not self._is_current(arrival):
                return
            self.outputs.publish(found, header)
            self.health.processed(time.monotonic() - arrival.at)
            self.last_frame = frame
            if self.locator and claim:
                self.locator.submit(claim, header, frame.size, found, setup.processor, setup.settings)
            self.outputs.publish_overlay(frame, found, header)

    def _fail(self, arrival: Arrival, reason: str) -> None:
        with self._publishing:
            if self._is_current(arrival):
                self.health.failed(reason)
                self._complaints.add(reason)
