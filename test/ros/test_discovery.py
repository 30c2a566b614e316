"""A node finds the processes of a ROS that is limited to localhost, however many there are."""

import os
import socket
from contextlib import ExitStack, closing

import pytest
from ament_index_python.packages import get_package_share_directory

from support.ros import PACKAGE, Peer


@pytest.mark.extended
def test_a_node_and_a_camera_that_start_after_32_other_processes_find_each_other(tmp_path, monkeypatch):
    # No other test uses this domain.
    monkeypatch.setenv("ROS_DOMAIN_ID", "101")
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))
    with ExitStack() as clean_up:
        for port in range(7410 + 250 * 101, 7410 + 250 * 101 + 2 * 32):
            clean_up.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        peer = clean_up.enter_context(closing(Peer(tmp_path)))
        profile = os.path.join(get_package_share_directory(PACKAGE), "config", "fastdds_localhost.xml")
        peer.start("env", f"FASTRTPS_DEFAULT_PROFILES_FILE={profile}", *peer.command(autostart=False))
        peer.until(lambda: ("detector", peer.get_namespace()) in peer.get_node_names_and_namespaces(), 30)
