"""Reading a bag's /tf and /tf_static in step with its frames. Stamps and times are in nanoseconds."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import TF_TYPES, stamp_and_frame_id
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.stamps import MAX_LATENESS

# tf2 keeps 10 s. Reading further ahead would push a frame's own transforms out of it.
_HISTORY = 10 * 10**9
_MAX_LOOKAHEAD = _HISTORY // 2
# TF starts so long before the first image.
_LEAD = 10**9


class _Span(NamedTuple):
    """The stamps of a child frame's first and latest transform."""

    first: int
    last: int


class TransformReader:
    """Gives the transforms that each frame of `image_topic` needs, as TransformStamped messages of ROS 2."""

    def __init__(self, bag: Bag, image_topic: Topic, more_static: Sequence[Any] = ()) -> None:
        # A recorder may get a static transform late, so a frame's first one holds from the start.
        self._static = {_child(transform): transform for transform in more_static}
        self._static_changes: deque[tuple[int, Any]] = deque()
        self._read_static(_messages(bag, "tf_static", image_topic))
        self._parents = {child: _parent(transform) for child, transform in self._static.items()}
        #: By child frame. None for one that has had no transform since time started again.
        self._spans: dict[str, _Span | None] = {}
        self._messages = _messages(bag, "tf", image_topic)
        self._next = next(self._messages, None)
        self._history: deque[tuple[int, Any]] = deque()
        #: How many transforms have been read for the present frame.
        self._count = 0
        self._last_read_stamp = 0
        self._last_frame_stamp = 0

    def static_at(self, time: int) -> list[Any]:
        """Return all the static transforms that hold at this time of recording."""
        while self._static_changes and self._static_changes[0][0] <= time:
            _, transform = self._static_changes.popleft()
            self._static[_child(transform)] = transform
            self._parents[_child(transform)] = _parent(transform)
        return list(self._static.values())

    def read_past(self, frames: Sequence[str], stamp: int, time: int) -> list[Any]:
        """Return the next dynamic transforms, until each link between these frames has one after the stamp.

        `time` is when the image was recorded. What was recorded much later is left for later images.
        """
        self._count = 0
        if stamp < self._last_frame_stamp - MAX_LATENESS and self._is_ahead_of(stamp):
            self._read_to_new_start(time + _MAX_LOOKAHEAD)
        while self._next and self._is_next_wanted(frames, stamp, time):
            self._read_next()
        if stamp and not self._last_frame_stamp:
            # A node would take so long over all that came before the first image that the image would time out.
            self._forget_before(stamp - _LEAD)
        self._last_frame_stamp = stamp
        return self.recent()[-self._count :] if self._count else []

    def recent(self) -> list[Any]:
        """Return the dynamic transforms of the last seconds that have been read, for a listener that comes late."""
        return [transform for _, transform in self._history]

    def covers(self, frames: Sequence[str], stamps: Sequence[int]) -> bool:
        """Return whether what has been read joins the frames at each of these stamps. To tf2, 0 means the latest."""
        spans = self._dynamic_links(frames)
        if spans is None:
            return False
        return all(span.first <= stamp <= span.last for span in spans for stamp in stamps if stamp)

    def _read_static(self, messages: Iterator[tuple[int, Any]]) -> None:
        latest = dict(self._static)
        for time, message in messages:
            for transform in message.transforms:
                child = _child(transform)
                previous = latest.get(child)
                latest[child] = transform
                if previous is None:
                    self._static[child] = transform
                elif (_parent(previous), previous.transform) != (_parent(transform), transform.transform):
                    self._static_changes.append((time, transform))

    def _is_next_wanted(self, frames: Sequence[str], stamp: int, time: int) -> bool:
        assert self._next
        recorded_at, message = self._next
        if not stamp:
            return recorded_at <= time
        if any(map(self._goes_back, message.transforms)):
            # A node forgets all transforms at this one, so it waits a little for the images to start again too.
            return recorded_at < time - MAX_LATENESS
        return recorded_at <= time + _MAX_LOOKAHEAD and not self._is_past(frames, stamp)

    def _forget_before(self, stamp: int) -> None:
        """Drop the transforms before this stamp from the history, but for each frame's last."""
        last_before = {}
        later = []
        for recorded_at, transform in self._history:
            if stamp_and_frame_id(transform)[0] < stamp:
                last_before[_child(transform)] = (recorded_at, transform)
            else:
                later.append((recorded_at, transform))
        self._history = deque([*last_before.values(), *later])

    def _is_ahead_of(self, stamp: int) -> bool:
        return any(span and span.last > stamp + MAX_LATENESS for span in self._spans.values())

    def _read_to_new_start(self, until: int) -> None:
        """Read on to the first message whose stamps go back, if one was recorded by this time."""
        while self._next and self._next[0] <= until:
            goes_back = any(map(self._goes_back, self._next[1].transforms))
            self._read_next()
            if goes_back:
                return

    def _read_next(self) -> None:
        assert self._next
        recorded_at, message = self._next
        if any(map(self._goes_back, message.transforms)):
            self._spans = dict.fromkeys(self._spans)
        for transform in message.transforms:
            self._add(transform, recorded_at)
        self._count += len(message.transforms)
        self._next = next(self._messages, None)

    def _add(self, transform: Any, recorded_at: int) -> None:
        child = _child(transform)
        stamp, _ = stamp_and_frame_id(transform)
        span = self._spans.get(child) or _Span(stamp, stamp)
        self._spans[child] = _Span(min(span.first, stamp), max(span.last, stamp))
        self._parents[child] = _parent(transform)
        self._last_read_stamp = stamp
        self._history.append((recorded_at, transform))
        while self._history[0][0] < recorded_at - _HISTORY:
            self._history.popleft()

    def _goes_back(self, transform: Any) -> bool:
        span = self._spans.get(_child(transform))
        return span is not None and stamp_and_frame_id(transform)[0] < span.last - MAX_LATENESS

    def _is_past(self, frames: Sequence[str], stamp: int) -> bool:
        spans = self._dynamic_links(frames)
        return spans is not None and min((span.last for span in spans), default=self._last_read_stamp) > stamp

    def _dynamic_links(self, frames: Sequence[str]) -> list[_Span] | None:
        """Return the span of each dynamic link between the frames, or None if nothing joins them yet."""
        paths = [self._ancestors(frame.lstrip("/")) for frame in frames if frame]
        if not paths:
            return []
        shared = set.intersection(*paths)
        if not shared:
            return None
        spans = [self._spans[child] for child in set.union(*paths) - shared if child in self._spans]
        return None if None in spans else list(filter(None, spans))

    def _ancestors(self, frame: str) -> set[str]:
        """Return the frame and those above it. A tree with a loop ends too."""
        found = set()
        while frame not in found:
            found.add(frame)
            frame = self._parents.get(frame, frame)
        return found


def _messages(bag: Bag, name: str, image_topic: Topic) -> Iterator[tuple[int, Any]]:
    """Yield the messages on the topic of this name, at the root or in a namespace that the image is in."""
    streams = []
    for topic in bag.topics(TF_TYPES):
        namespace, _, last_word = topic.name.lstrip("/").rpartition("/")
        if last_word == name and (not namespace or image_topic.name.lstrip("/").startswith(f"{namespace}/")):
            streams.append(bag.messages(topic))
    return iter(heapq.merge(*streams, key=itemgetter(0)))


# ROS 1 allows a leading slash, which tf2 drops.
def _child(transform: Any) -> str:
    return str(transform.child_frame_id).lstrip("/")


def _parent(transform: Any) -> str:
    return str(transform.header.frame_id).lstrip("/")
