"""TEMPORARY: FrameNamer is in recordings.py."""

from jsk_dl_perception.datasets.recordings import FrameNamer

__all__ = ["FrameNamer"]
