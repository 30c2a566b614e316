"""What is to be scored against what, and the reading of its labels."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.executor import Executor


@dataclass(frozen=True)
class Plan:
    """`labels` has no place, one for all recordings, or one for each. `iou` is that of all figures but COCO's."""

    recordings: Sequence[Recording]
    topic: str | None = None
    labels: Sequence[LabelSource] = ()
    truth_names: Sequence[str] | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    unlabelled_is_empty: bool = False
    iou: float = 0.5

    def __post_init__(self) -> None:
        if len(self.labels) not in (0, 1, len(self.recordings)):
            raise InputError(
                f"--labels is given {len(self.labels)} times for {len(self.recordings)} recordings; "
                "give it once for all, or once for each in their order"
            )

    @property
    def files(self) -> list[Path]:
        """All that is read of recordings and labels."""
        inputs: list[Recording | LabelSource] = [*self.recordings, *self.labels]
        return [file for each in inputs for file in each.files]

    def read_labels(self, crew: Executor) -> dict[Recording, Labels | InputError]:
        """Each recording's labels. A bad label file raises, but a bad topic is the fault of its bag alone."""
        places = dict(zip(self.recordings, list(self.labels) * len(self.recordings), strict=False))
        in_files = {place: read_labels(place, self.truth_names) for place in dict.fromkeys(self.labels) if place.path}
        labels: dict[Recording, Labels | InputError] = {}
        for place in dict.fromkeys(self.labels):
            recordings = [recording for recording, its in places.items() if its == place]
            work = partial(_in_own_bag, place, self.truth_names)
            labels.update(dict.fromkeys(recordings, in_files[place]) if place.path else crew.each(work, recordings))
        return labels


def _in_own_bag(place: LabelSource, names: Sequence[str] | None, recording: Recording) -> Labels:
    with ExitStack() as opened:
        return read_labels(place, names, opened.enter_context(Bag(recording.path)) if recording.kind == "bag" else None)
