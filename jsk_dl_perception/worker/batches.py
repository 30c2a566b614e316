"""Frames that wait for the same model run together. None waits for another to come."""

from .scheduler import Scheduler
from .session import Session
from .watchdog import Activity

# A frame has hung after this long, and many times the slowest so far, and what NMS may need for each box asked for.
_FRAME_SECONDS, _SLOWER, _BOX_SECONDS = 2.0, 20, 0.01


def serve_next(waiting: Scheduler[Session], activity: Activity) -> None:
    """Run the frame whose turn it is, with its company. Raises BrokenGpuError if only a new process can go on."""
    first = waiting.take()
    if (ready := first.chosen) is None:
        # Its connection has been closed.
        return
    runner = ready.runner
    sessions = [first, *waiting.take_along(lambda other: other.chosen is ready, runner.capacity - 1)]
    jobs = [session.take_job() for session in sessions]
    each = (_SLOWER * runner.slowest + _BOX_SECONDS * query.max_detections for _, query in jobs)
    activity.begin(ready.subject, _FRAME_SECONDS + sum(each))
    outcomes = runner.run_each(jobs)
    for session, outcome in zip(sessions, outcomes, strict=True):
        session.answer(outcome)
    if not any(isinstance(outcome, Exception) for outcome in outcomes):
        runner.audit()
