"""What `eval` and `compare` print and write."""

import logging
from collections.abc import Iterable, Sequence

from ..evaluation import wording
from ..evaluation.plan import Plan
from ..evaluation.recorded import Recorded
from ..evaluation.steady import Setup
from .outputs import check_writable

_SHOWN = 3


def check_outputs(targets: Iterable[str | None], plan: Plan, detectors: Sequence[Setup | Recorded]) -> None:
    """Raise unless each target can be written, and is none of the inputs."""
    recorded = (file for each in detectors if isinstance(each, Recorded) for file in each.place.files)
    check_writable(targets, [*plan.files, *recorded], *(each.settings for each in detectors if isinstance(each, Setup)))


def warn(*summaries: wording.Summary) -> None:
    """Log what bears on the figures. The JSON and the report have every case."""
    for heading, cases in wording.cautions(*summaries):
        more = f"; and {len(cases) - _SHOWN} more" * (len(cases) > _SHOWN)
        logging.warning("%s: %s%s", heading, "; ".join(cases[:_SHOWN]), more)
