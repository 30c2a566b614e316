"""The line in which the player tells the user, and its launch file, which of a bag's topics it plays.

A detector's topics are fixed when it starts. The launch file cannot look them up itself, since it runs in ROS's own
Python, which may lack the packages that read bags.
"""

import re
from collections.abc import Mapping

_LINE = re.compile(r"^Playing (image:=.*)\n", re.MULTILINE)


def announcement(topics: Mapping[str, str]) -> str:
    """Return the line for these topics, which are given by the names of the detector's launch arguments."""
    return f"Playing {' '.join(f'{name}:={topic}' for name, topic in topics.items())}\n"


def read_announcement(output: bytes | bytearray) -> dict[str, str] | None:
    """Return the topics in the player's output, or None until their whole line is there."""
    line = _LINE.search(output.decode(errors="replace"))
    return dict(re.findall(r"(\w+):=(\S+)", line[1])) if line else None
