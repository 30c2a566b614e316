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
    """The cells of the tables in a section."""
    section = re.split(r"\n#+ ", f"\n{(ROOT / 'docs' / page).read_text()}".partition(f"# {heading}\n")[2])[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| `")]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def topics_of(peer, name):
    """Each as its name relative to the node, its direction and its type."""
    space = peer.get_namespace()
    found = set()
    if (name, space) not in peer.get_node_names_and_namespaces():
        return found
    ways = {"in": peer.get_subscriber_names_and_types_by_node, "out": peer.get_publisher_names_and_types_by_node}
    for way, ask in ways.items():
        for topic, (kind,) in ask(name, space):
            relative = topic.replace(f"{space}/{name}/", "~/").removeprefix(f"{space}/")
            found |= {(relative, way, kind.replace("/msg", ""))} if topic not in ROS_TOPICS else set()
    return found


def hold_topics(peer, name, listed):
    wanted = {(quoted(topic)[0], way, quoted(kind)[0]) for topic, way, kind, *_ in listed}
    with suppress(AssertionError):
        peer.until(lambda: topics_of(peer, name) >= wanted, 30)
    peer.spin(0.5)
    assert topics_of(peer, name) == wanted


def parameters_of(peer, name):
    names = list(set(peer.call(ListParameters, f"{name}/list_parameters").result.names) - ROS_PARAMETERS)
    values = peer.call(GetParameters, f"{name}/get_parameters", names=names).values
    return dict(zip(names, map(parameter_value_to_python, values), strict=True))


def test_it_lists_every_executable():
    installed = re.findall(r'f"(\w+) = \{NAME\}\.nodes\.', (ROOT / "setup.py").read_text())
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
        # The manual has words for what is unset.
        assert NODE[key].parse(default.strip("`")) == value if value != "" else "`" not in default, key
        assert (live == "yes") == NODE[key].live, key


@pytest.mark.parametrize("solid", [False, True], ids=["2D", "3D"])
def test_the_detectors_topics_and_diagnostics(peer, spotter, solid):
    space = {"depth": "depth", "depth_camera_info": "depth_camera_info", "target_frame": "odom"} if solid else {}
    names = [quoted(row[0])[0] for row in rows("nodes.md", "Nodes")][: None if solid else 1]
    for name in names:
        peer.run(name, model=spotter, **space)
    for name in names:
        hold_topics(peer, name, rows("nodes.md", "Topics") + rows("nodes.md", "With depth") * solid)
    part, page = ("3D", "3d.md") if solid else ("detection", "nodes.md")
    keys = {key for row in rows(page, "Diagnostics") for key in quoted(row[0])}
    assert next_status(peer, part=part)[1].keys() == keys


@pytest.mark.parametrize("row", rows("nodes.md", "Feeders"), ids=lambda row: quoted(row[0])[0])
def test_the_feeders(peer, tmp_path, row):
    (name,) = quoted(row[0])
    parameters = quoted(row[1])
    # Both wait for a detector.
    peer.run(name, source=video(tmp_path / "clip.avi", 2))
    hold_topics(peer, name, rows("nodes.md", f"{name}'s topics"))
    assert parameters_of(peer, name).keys() == set(parameters)
