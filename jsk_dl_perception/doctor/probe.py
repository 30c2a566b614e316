"""TEMPORARY: use doctor.self_test."""

from jsk_dl_perception.doctor.self_test import convolution_model as _probe_model

__all__ = ["_probe_model"]
