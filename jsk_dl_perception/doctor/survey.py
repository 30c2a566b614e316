"""TEMPORARY: use doctor.gather."""

from jsk_dl_perception.doctor.gather import gather_facts

__all__ = ["gather_facts"]
