"""Scoring detectors on bags, videos and image folders."""

from jsk_dl_perception.errors import require_extra

require_extra("eval", "rosbags", "mcap", "pycocotools", "jinja2")
