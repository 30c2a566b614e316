"""TEMPORARY: use doctor.diagnosis."""

from jsk_dl_perception.doctor.diagnosis import Diagnosis as Verdict
from jsk_dl_perception.doctor.diagnosis import judge

__all__ = ["Verdict", "judge"]
