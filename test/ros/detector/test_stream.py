"""Which frames get a result, and how tracks run through them."""

import time

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus

from support.detector_node import (
    RED,
    change_state,
    next_status,
    result_for,
    set_parameters,
    start_and_connect,
)
from support.ros import image, image_at, labels, track_ids
from support.spotter import scene


def test_the_newest_frame_wins_and_drops_are_counted(peer, slow_spotter):
    _, camera, results = start_and_connect(peer, model=slow_spotter, cpu_threads=1)
    _, before = next_status(peer)
    for number in range(1, 31):
        camera.publish(image(RED[::5, ::5], number))
        peer.spin(0.03)
    answered = len(results)
    peer.until(lambda: results and results[-1].header.stamp.sec == 30)
    # No queue has built up: one result was on its way, one frame was running, and the last one waited.
    assert len(results) - answered <= 3
    status, after = next_status(
        peer, lambda _, values: int(values["frames_processed"]) == int(before["frames_processed"]) + len(results)
    )
    change = {
        key: int(after[f"frames_{key}"]) - int(before[f"frames_{key}"]) for key in ("received", "dropped", "failed")
    }
    assert len(results) < 20 and change == {"received": 30, "dropped": 30 - len(results), "failed": 0}
    assert (status.level, status.hardware_id, after["device"]) == (DiagnosticStatus.OK, "cpu", "cpu")


def test_max_rate_caps_the_rate_that_diagnostics_reports(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter, max_rate=4)
    began = time.monotonic()
    peer.create_timer(0.02, lambda: camera.publish(image(RED[::5, ::5])))
    peer.spin(1.5)
    _, values = next_status(peer)
    assert 2 <= len(results) <= (time.monotonic() - began) * 4 + 1
    assert 0 < float(values["rate_hz"]) <= 5.5 and float(values["latency_ms"]) > 0


def test_tracks_follow_the_stamps(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter)

    def track(seconds, pixels=RED):
        return track_ids(result_for(peer, camera, results, image_at(pixels, seconds)))

    assert track(99) == [""] and set_parameters(peer, track=True).successful
    # Dropped frames and a late one; ten seconds of nothing; no frames for as long; a rewind.
    assert [track(seconds) for seconds in (100, 100.1, 101.5, 101.48, 101.6)] == [["1"]] * 5
    assert [track(102 + step, scene()) for step in range(10)] == [[]] * 10
    assert [track(seconds) for seconds in (112, 112.1, 122, 122.1, 121.5, 121.6)] == [[n] for n in "223344"]
    # Too weak to be published, but it keeps the track.
    assert [track(122 + step, np.uint8(RED * 0.5)) for step in range(4)] == [[]] * 4 and track(126) == ["4"]
    assert change_state(peer, "deactivate")[0] and change_state(peer, "activate")[0]
    peer.publish_until(lambda: len(results) > 1, camera, image_at(RED, 126.1))
    assert track_ids(results[-1]) == ["4"]
    # A driver that sets no stamps.
    assert [track(0), track(0)] == [["5"], ["5"]]
    assert set_parameters(peer, track_timeout=0.2).successful
    peer.spin(0.3)
    assert track(0) == ["6"]


def test_pixel_range_holds_from_the_next_frame(peer, spotter):
    _, camera, results = start_and_connect(peer, model=spotter, pixel_range=[0, 60_000])
    twelve_bits = RED.astype("<u2") * 16

    def found_in(number):
        message = image(twelve_bits, number, encoding="bgr16", step=twelve_bits[0].nbytes)
        return labels(result_for(peer, camera, results, message))

    assert found_in(1) == []
    for number, (value, expected) in enumerate([([0, 4095], ["red"]), ("full", []), ("auto", ["red"])], 2):
        assert set_parameters(peer, pixel_range=value).successful
        assert found_in(number) == expected
    assert "pixel_range must be" in set_parameters(peer, pixel_range=[4095, 0]).reason
