"""Scoring detectors on bags, videos and image folders."""

from ..errors import require

require("eval", "rosbags", "mcap", "pycocotools", "jinja2")
