"""Choosing the frames that are worth a person's time, from any number and in bounded memory.

A frame's value is what it adds to those that are already chosen: objects, doubts, and another view. They are chosen
greedily, one by one. Whenever too many candidates have gathered, the same choice thins them out.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.evaluation.extraction.folder import read_image
from jsk_dl_perception.evaluation.extraction.frames import NamedFrame
from jsk_dl_perception.evaluation.extraction.similarity import UNRELATED, Gallery, Thumbnail, distances
from jsk_dl_perception.evaluation.extraction.uncertainty import Doubt, Examiner, Findings, TrackedObject
from jsk_dl_perception.progress import with_progress

# What a new object is worth, a full doubt, and a view that is unrelated to all others.
_OBJECT_VALUE = 1.0
_DOUBT_VALUE = 2.0
_VIEW_VALUE = 1.0
# Each chosen frame that has an object, or a doubt about it, leaves this share of that value to the next.
_REPEAT_SHARE = 0.25
# A shorter track is often a false positive or a piece of another, and counts in proportion.
_FULL_TRACK_HITS = 5
# Only a frame's largest doubts count, or the most crowded frames would always win.
_DOUBTS_PER_FRAME = 3
# Two frames this far apart are of different scenes, as photos are.
_SCENE_CUT = 0.8 * UNRELATED
# After thinning, twice the frames that are wanted stay, and at least so many.
_MIN_CANDIDATES = 200
_CACHED_THUMBNAILS = 64
_MAX_LABELS_SHOWN = 3


@dataclass
class Candidate:
    """A frame that is no near duplicate of an earlier one."""

    recording: Recording
    index: int
    thumbnail: Thumbnail
    findings: Findings


class _Coverage:
    """How often the chosen frames have each object, and a doubt about it."""

    def __init__(self, chosen: Iterable[Findings]) -> None:
        self._objects = Counter[TrackedObject]()
        self._doubts = Counter[TrackedObject]()
        for findings in chosen:
            self.add(findings)

    def add(self, findings: Findings) -> None:
        self._objects.update(findings.objects)
        self._doubts.update({doubt.subject for doubt in findings.doubts})

    def value_of(self, findings: Findings) -> float:
        """Return what a frame's objects and doubts would add."""
        objects = sum(
            min(1, each.hits / _FULL_TRACK_HITS) * _REPEAT_SHARE ** self._objects[each] for each in findings.objects
        )
        doubts = sum(map(self._strength, self._largest_doubts(findings)))
        return _OBJECT_VALUE * objects + _DOUBT_VALUE * doubts

    def reasons_for(self, findings: Findings) -> list[str]:
        """Return in words what a frame's objects and doubts would add."""
        reasons = [f"{doubt.kind}: {doubt.text}" for doubt in self._largest_doubts(findings)]
        if new := Counter(each.label for each in findings.objects if not self._objects[each]):
            shown = [f"{count} {label}" for label, count in new.most_common(_MAX_LABELS_SHOWN)]
            reasons.append(f"new objects: {', '.join(shown)}{', ...' if len(new) > len(shown) else ''}")
        return list(dict.fromkeys(reasons))

    def _largest_doubts(self, findings: Findings) -> list[Doubt]:
        return heapq.nlargest(_DOUBTS_PER_FRAME, findings.doubts, key=self._strength)

    def _strength(self, doubt: Doubt) -> float:
        return doubt.strength * _REPEAT_SHARE ** self._doubts[doubt.subject]


class Selector:
    """Takes the frames of recordings in their order, and chooses the best: without an examiner, by their looks."""

    def __init__(self, count: int, examiner: Examiner | None, earlier_images: list[Path]) -> None:
        #: How many frames were dropped as near duplicates.
        self.duplicates = 0
        self._count = count
        self._examiner = examiner
        self._candidates: list[Candidate] = []
        self._candidate_gallery = Gallery()
        #: The last frame that was examined.
        self._last: Candidate | None = None
        #: The images of the folder, also those that were deleted, and what was seen in those of these recordings.
        self._earlier_gallery = Gallery()
        self._earlier_findings: list[Findings] = []
        load = lru_cache(_CACHED_THUMBNAILS)(_load_thumbnail)
        for path in with_progress(earlier_images, "the folder's images", len(earlier_images)):
            if thumbnail := load(path):
                self._earlier_gallery.add(thumbnail, partial(load, path))

    def offer(self, named: NamedFrame, is_known: bool) -> None:
        """Take the next frame. One that the folder knows is not chosen, and what it shows counts as covered."""
        if named.decoded is None:
            return
        thumbnail = Thumbnail(named.decoded)
        if not is_known and self._is_duplicate(thumbnail):
            self.duplicates += 1
            return
        findings = Findings()
        if self._examiner:
            findings = self._examiner.examine(named.decoded, self._starts_sequence(named, thumbnail))
        self._last = Candidate(named.recording, named.index, thumbnail, findings)
        if is_known:
            self._earlier_findings.append(findings)
            if not self._earlier_gallery.has_duplicate_of(thumbnail):
                self._earlier_gallery.add(thumbnail)
        else:
            self._add(self._last)

    def choose(self) -> list[tuple[Candidate, list[str]]]:
        """Return the best frames, each with the reasons for it. There may be fewer than were asked for."""
        # A frame that a person has deleted may have come after its duplicate.
        wanted = [each for each in self._candidates if not self._earlier_gallery.has_duplicate_of(each.thumbnail)]
        self.duplicates += len(self._candidates) - len(wanted)
        self._candidates = wanted
        return list(islice(self._best_first(), self._count))

    def _is_duplicate(self, thumbnail: Thumbnail) -> bool:
        if self._last and thumbnail.is_like(self._last.thumbnail):
            return True
        return any(each.has_duplicate_of(thumbnail) for each in (self._earlier_gallery, self._candidate_gallery))

    def _starts_sequence(self, named: NamedFrame, thumbnail: Thumbnail) -> bool:
        last = self._last
        if last is None or last.recording is not named.recording:
            return True
        return bool(np.linalg.norm(thumbnail.descriptor - last.thumbnail.descriptor) > _SCENE_CUT)

    def _add(self, candidate: Candidate) -> None:
        kept_count = max(2 * self._count, _MIN_CANDIDATES)
        if len(self._candidates) >= 2 * kept_count:
            # The latest stay, since their tracks are still short and may yet flicker.
            latest = self._candidates[-_FULL_TRACK_HITS:]
            del self._candidates[-_FULL_TRACK_HITS:]
            self._candidates = [each for each, _ in islice(self._best_first(), kept_count)] + latest
            self._candidate_gallery = Gallery()
            for each in self._candidates:
                self._candidate_gallery.add(each.thumbnail)
        self._candidates.append(candidate)
        self._candidate_gallery.add(candidate.thumbnail)

    def _best_first(self) -> Iterator[tuple[Candidate, list[str]]]:
        """Yield the candidates with their reasons, always the one that adds most to those before it."""
        candidates = self._candidates
        coverage = _Coverage(self._earlier_findings)
        descriptors = np.array([each.thumbnail.descriptor for each in candidates])
        nearest = np.array([self._earlier_gallery.distance_to(each.thumbnail) for each in candidates])

        def entry(number: int) -> tuple[float, int]:
            view_value = _VIEW_VALUE * nearest[number] / UNRELATED
            return -(coverage.value_of(candidates[number].findings) + view_value), number

        # A value can only fall, so it is computed again only when its frame comes to the top.
        queue = sorted(map(entry, range(len(candidates))))
        while queue:
            _, number = heapq.heappop(queue)
            current = entry(number)
            if queue and current > queue[0]:
                heapq.heappush(queue, current)
                continue
            findings = candidates[number].findings
            view = f"new view: {nearest[number] / UNRELATED:.0%} unlike the most similar image"
            yield candidates[number], coverage.reasons_for(findings) or [view]
            coverage.add(findings)
            np.minimum(nearest, distances(descriptors, descriptors[number]), out=nearest)


def _load_thumbnail(path: Path) -> Thumbnail | None:
    frame = read_image(path)
    return Thumbnail(frame) if frame else None
