"""The cause and the remedy, for the message of a start that has failed."""

from jsk_dl_perception.doctor.survey import gather_facts
from jsk_dl_perception.doctor.verdict import judge

# The trials are left out: the worker has run them, and has said how they went.
_STAGES = {"cpu": ("python", "cpu"), "cuda": ("driver", "device", "cuda", "cudnn")}
_DOCTOR = "`jsk-dl doctor` gives the full check"


def explain_failure(device: str) -> str:
    """Look at the machine, and say in a few sentences what keeps the device from working."""
    try:
        failures = judge(gather_facts(device, stages=_STAGES[device.partition(":")[0]])).failures
    # A machine that cannot start the check must still get its fallback.
    except OSError:
        failures = []
    if not (failures and (first := failures[0].problem)):
        return _DOCTOR
    found = "; ".join(dict.fromkeys(failure.found for failure in failures))
    return f"Cause ({failures[0].stage}): {found}. Needed: {first.needed}. Remedy: {first.remedy} ({_DOCTOR})"
