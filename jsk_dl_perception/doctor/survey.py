"""TEMPORARY: use doctor.gather."""

from jsk_dl_perception.doctor.gather import MODEL_SECONDS, gather_facts
from jsk_dl_perception.doctor.gather import SELF_TEST_SECONDS as TRIAL_SECONDS

__all__ = ["MODEL_SECONDS", "TRIAL_SECONDS", "gather_facts"]
