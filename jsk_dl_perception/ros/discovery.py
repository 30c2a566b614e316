"""Lets a node find every process of a ROS that is limited to localhost.

From Jazzy on, such a process announces itself only to the ports of the first 32 on the machine. Two that start later
never meet, and neither says so. Fast DDS has ports for about 100, so the node announces itself to the others too. They
depend on the domain, and so cannot stand in the profile's file.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from jsk_dl_perception.ros.launch.environment import LOCALHOST_PROFILE, profile_variable, shipped_profile

# Fast DDS tries 100 ports after the first.
_LATER_PROCESSES = range(32, 101)
_MAX_PORT = 65535
_LOCATOR = "<locator><udpv4><address>127.0.0.1</address><port>{}</port></udpv4></locator>"


@contextmanager
def finding_all_local_processes() -> Iterator[None]:
    """Extend the package's profile for localhost, if that is in use. Make the process's first node in this block."""
    variable = profile_variable(os.environ)
    profile = os.environ.get(variable, "")
    with ExitStack() as clean_up:
        # Humble announces by multicast, which a list of peers would replace.
        if os.environ.get("ROS_DISTRO") != "humble" and _is_shipped_for_localhost(profile):
            # Without a temporary file the node still works beside the first 32.
            with suppress(OSError, ValueError):
                file = clean_up.enter_context(NamedTemporaryFile(prefix="jsk_dl_", suffix=".xml"))
                content = _with_peers(Path(profile).read_text(), int(os.environ.get("ROS_DOMAIN_ID") or 0))
                Path(file.name).write_text(content)
                clean_up.callback(os.environ.update, {variable: profile})
                os.environ[variable] = file.name
        yield


def _is_shipped_for_localhost(profile: str) -> bool:
    return os.path.isfile(profile) and os.path.samefile(profile, shipped_profile(LOCALHOST_PROFILE))


def _with_peers(profile: str, domain: int) -> str:
    # The formula of the RTPS standard, section 9.6.1.1.
    ports = [7400 + 250 * domain + 10 + 2 * index for index in _LATER_PROCESSES]
    peers = "".join(_LOCATOR.format(port) for port in ports if port <= _MAX_PORT)
    builtin = f"<builtin><initialPeersList>{peers}</initialPeersList></builtin>"
    return profile.replace("</rtps>", f"{builtin}</rtps>")
