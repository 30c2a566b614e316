"""On a GPU, many frames of a recording are in flight at once."""

from unittest.mock import patch

import numpy as np

from jsk_dl_perception.datasets.playback import RecordedFrame
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.evaluation.inference.detector import Setup, SteadyDetector
from jsk_dl_perception.evaluation.inference.executor import detect_in
from jsk_dl_perception.evaluation.inference.loop import outcomes
from support import bags
from support.exports import queries, saved
from support.networks import noise


def test_every_frame_keeps_its_place_and_only_those_that_ran_alone_are_timed(saboteur, spotter, tmp_path):
    records = bags.frames(range(290))
    records[70] = (*records[70][:2], bags.compressed(b"broken", bags.stamp(70)))
    recording = find_recording(str(bags.mcap_file(tmp_path / "run", records)))
    with SteadyDetector(Setup({"model": str(spotter), "cpu_fallback": False})) as detector:
        run = detect_in(recording, detector, None)
    assert run.frames["stamp"].tolist() == list(map(bags.stamp, range(290)))
    assert [run.found_in(n)["box"].tolist() for n in range(290)] == [[bags.square(n)] * (n != 70) for n in range(290)]
    assert np.flatnonzero(~run.frames["done"]).tolist() == [70] and "frame 70" in run.skipped[0]
    assert np.flatnonzero(np.isfinite(run.frames["ms"])).tolist() == [*range(20), 276]


def test_the_load_for_a_new_shape_is_not_timed(saboteur, tmp_path):
    model = saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")
    shots = [RecordedFrame(0, 0, "", bags.image(noise(60, 60).pixels, 0))]
    with SteadyDetector(Setup({"model": str(model), "precision": "fp32"})) as detector:
        before = len(saboteur.prepared())
        # It is read as the clock starts and as it stops.
        with patch("time.perf_counter", lambda: len(saboteur.prepared())):
            (outcome,) = outcomes(shots, detector)
    assert outcome.ms == 0 and len(saboteur.prepared()) == before + 1
