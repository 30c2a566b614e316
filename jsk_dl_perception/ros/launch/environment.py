"""The environment variables with which a launch file starts a node: Fast DDS's profile, and glibc's allocator."""

import os
from collections.abc import Mapping

from ament_index_python.packages import get_package_share_directory

PACKAGE = "jsk_dl_perception"
LOCALHOST_PROFILE = "fastdds_localhost.xml"
_OWN_DDS_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS")
# With these glibc keeps a frame's memory for the next one, and does not fault in new pages each time.
_MALLOC_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def node_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to these, for a node that handles large frames. None of the user's is replaced."""
    added = {name: value for name, value in _MALLOC_VARIABLES.items() if name not in variables}
    default_file = f"DEFAULT_{_library(variables)}_PROFILES.xml"
    if not (any(map(variables.get, _OWN_DDS_VARIABLES)) or os.path.exists(default_file)):
        added[profile_variable(variables)] = suitable_profile(variables)
    return added


def profile_variable(variables: Mapping[str, str]) -> str:
    """Return the variable from which this ROS's Fast DDS takes the path of its profile."""
    return f"{_library(variables)}_DEFAULT_PROFILES_FILE"


def suitable_profile(variables: Mapping[str, str]) -> str:
    """Return the path of the package's profile for a process with these variables."""
    # ROS adds its localhost transports to a profile's, so a profile with open UDP would undo the limit.
    return shipped_profile(LOCALHOST_PROFILE if _is_limited_to_localhost(variables) else "fastdds.xml")


def shipped_profile(name: str) -> str:
    """Return the path of one of the package's profiles."""
    return os.path.join(get_package_share_directory(PACKAGE), "config", name)


def has_leftover_localhost_only(variables: Mapping[str, str]) -> bool:
    """Return whether the user asks for localhost only by the variable that this ROS no longer reads."""
    return variables.get("ROS_LOCALHOST_ONLY") == "1" and not _is_limited_to_localhost(variables)


def _library(variables: Mapping[str, str]) -> str:
    # Kilted has Fast DDS 3, which has a new name in its variable and in its default file.
    return "FASTDDS" if _is_kilted_or_later(variables) else "FASTRTPS"


def _is_limited_to_localhost(variables: Mapping[str, str]) -> bool:
    if variables.get("ROS_LOCALHOST_ONLY") == "1" and not _is_kilted_or_later(variables):
        return True
    return variables.get("ROS_DISTRO") != "humble" and variables.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST"


def _is_kilted_or_later(variables: Mapping[str, str]) -> bool:
    # The distributions are named in alphabetical order.
    return variables.get("ROS_DISTRO", "") >= "kilted"
