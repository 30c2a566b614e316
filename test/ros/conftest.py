import os
from importlib.util import find_spec

import pytest

# Without ROS the files cannot even be imported.
collect_ignore_glob = [] if find_spec("rclpy") else ["*"]

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
# Tests that run side by side must not see each other's topics.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["ROS_DOMAIN_ID"] = str(1 + int(worker.removeprefix("gw")) % 100)
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"


@pytest.fixture
def peer(tmp_path, monkeypatch):
    from support.ros import Peer

    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))
    node = Peer(tmp_path)
    yield node
    node.close()
