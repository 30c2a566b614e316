"""The manual's tables, beside what running nodes declare."""

import re
from contextlib import suppress

import pytest
from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.parameter import parameter_value_to_python

from jsk_dl_perception.settings import NODE
from support.detector_node import next_status
from support.machine import ROOT
from support.videos import video

# rclpy gives every node these.
ROS_TOPICS = {"/rosout", "/parameter_events"}
ROS_PARAMETERS = {"use_sim_time", "start_type_description_service"}


def rows(page, heading):
    """Return the cells of the tables in a section."""
    _, _, after_heading = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")
    section = re.split(r"\n#+ ", after_heading)[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def topics_of(peer, name):
    """Return a node's topics, each as its name relative to the node, its direction and its type."""
    namespace = peer.get_namespace()
    found = set()
    if (name, namespace) not in peer.get_node_names_and_namespaces():
        return found
    getters = {"in": peer.get_subscriber_names_and_types_by_node, "out": peer.get_publisher_names_and_types_by_node}
    for direction, get_topics in getters.items():
        for topic, (type_name,) in get_topics(name, namespace):
            if topic not in ROS_TOPICS:
                relative = topic.replace(f"{namespace}/{name}/", "~/").removeprefix(f"{namespace}/")
                found.add((relative, direction, type_name.replace("/msg", "")))
    return found


def assert_topics(peer, name, listed):
    wanted = {(quoted(topic)[0], direction, quoted(type_name)[0]) for topic, direction, type_name, *_ in listed}
    with suppress(AssertionError):
        peer.until(lambda: topics_of(peer, name) >= wanted, 30)
    peer.spin(0.5)
    assert topics_of(peer, name) == wanted


def parameters_of(peer, name):
    names = list(set(peer.call(ListParameters, f"{name}/list_parameters").result.names) - ROS_PARAMETERS)
    values = peer.call(GetParameters, f"{name}/get_parameters", names=names).values
    return dict(zip(names, map(parameter_value_to_python, values), strict=True))


def test_it_lists_every_executable():
    installed = re.findall(r'f"(\w+) = \{NAME\}\.ros\.', (ROOT / "setup.py").read_text())
    assert [quoted(row[0])[0] for heading in ("Nodes", "Feeders") for row in rows("nodes.md", heading)] == installed


@pytest.mark.parametrize("row", rows("nodes.md", "Nodes"), ids=lambda row: quoted(row[0])[0])
def test_the_detectors_parameters_and_defaults(peer, row):
    (name,), (model,) = map(quoted, row)
    peer.start(*peer.command(name)[:4], "-p", "autostart:=false")
    declared = parameters_of(peer, name)
    listed = {quoted(row[0])[0]: row for row in rows("settings.md", "Settings")}
    assert declared.keys() == listed.keys() and declared.pop("model") == model and declared.pop("autostart") is False
    for key, value in declared.items():
        _, default, _, live, _ = listed[key]
        if value == "":
            # The manual has words for what is unset.
            assert "`" not in default, key
        else:
            assert NODE[key].parse(default.strip("`")) == value, key
        assert (live == "yes") == NODE[key].live, key


@pytest.mark.parametrize("with_depth", [False, True], ids=["2D", "3D"])
def test_the_detectors_topics_and_diagnostics(peer, spotter, with_depth):
    names = ["detector"]
    parameters = {}
    listed = rows("nodes.md", "Topics")
    if with_depth:
        names = [quoted(row[0])[0] for row in rows("nodes.md", "Nodes")]
        parameters = {"depth": "depth", "depth_camera_info": "depth_camera_info", "target_frame": "odom"}
        listed += rows("nodes.md", "With depth")
    for name in names:
        peer.run(name, model=spotter, **parameters)
    for name in names:
        assert_topics(peer, name, listed)
    part, page = ("3D", "3d.md") if with_depth else ("detection", "nodes.md")
    keys = {key for row in rows(page, "Diagnostics") for key in quoted(row[0])}
    assert next_status(peer, part=part)[1].keys() == keys


@pytest.mark.parametrize("row", rows("nodes.md", "Feeders"), ids=lambda row: quoted(row[0])[0])
def test_the_feeders(peer, tmp_path, row):
    (name,) = quoted(row[0])
    parameters = quoted(row[1])
    # Both wait for a detector.
    peer.run(name, source=video(tmp_path / "clip.avi", 2))
    assert_topics(peer, name, rows("nodes.md", f"{name}'s topics"))
    assert parameters_of(peer, name).keys() == set(parameters)
