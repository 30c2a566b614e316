"""HOTA against cases worked out on paper, and IDF1 and MOTA against py-motmetrics."""

import motrics
import numpy as np
import pytest

from jsk_dl_perception.metrics.tracks import TrackRows, combine_scores, score_tracks
from support import mot

BOX = (0, 0, 100, 100)
ELSEWHERE = (500, 0, 600, 100)


def table(*rows):
    """Rows of frame, id and box."""
    frames, ids, boxes = zip(*rows, strict=True) if rows else ((), (), ())
    return TrackRows(np.int64(frames), np.int64(ids), np.float32(boxes).reshape(-1, 4))


def track(track_id, frames, box=BOX):
    return [(frame, track_id, box) for frame in frames]


def figures(scores):
    return pytest.approx((scores.hota, scores.idf1, scores.mota))


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        (track(7, range(10)), (1, 1, 1)),
        ([], (0, 0, 0)),
        # Each half has an association accuracy of 5 / 10.
        (track(7, range(5)) + track(8, range(5, 10)), (0.5**0.5, 0.5, 0.9)),
        # Detection and association accuracy are both 4 / 10.
        (track(7, range(4)), (0.4, 8 / 14, 0.4)),
        # Detection accuracy is 10 / 30.
        (track(7, range(10)) + track(8, range(20), ELSEWHERE), ((1 / 3) ** 0.5, 0.5, -1)),
        # An IoU of 0.62 passes 12 of the 19 thresholds.
        (track(7, range(10), (0, 0, 62, 100)), (12 / 19, 1, 1)),
    ],
)
def test_one_object_in_ten_frames(tracks, expected):
    assert expected == figures(score_tracks(table(*track(1, range(10))), table(*tracks[::-1])))


def test_a_sequence_without_objects_or_boxes_adds_nothing():
    found = score_tracks(table(*track(1, range(10))), table(*track(7, range(4))))
    assert figures(combine_scores([score_tracks(table(), table()), found])) == (0.4, 8 / 14, 0.4)


def test_sequences_are_combined_by_their_counts_and_share_no_ids():
    whole = score_tracks(table(*track(1, range(30))), table(*track(7, range(30))))
    split = score_tracks(table(*track(1, range(10))), table(*track(7, range(5)), *track(8, range(5, 10))))
    assert figures(combine_scores([whole, split])) == ((35 / 40) ** 0.5, 35 / 40, 39 / 40)


def test_thousands_of_short_tracks_take_no_matrix_of_their_own(monkeypatch):
    compute_identity = motrics.compute_identity
    given = set()

    def spy(object_ids, object_boxes, track_ids, *others):
        given.update(*track_ids)
        return compute_identity(object_ids, object_boxes, track_ids, *others)

    monkeypatch.setattr(motrics, "compute_identity", spy)
    flicker = [(frame, frame, BOX) for frame in range(3, 2000)]
    scores = score_tracks(table(*track(1, range(2000))), table(*flicker, *track(0, range(3))))
    assert scores.idf1 == 3 / 2000 and given == {0}


def test_a_match_lasts_across_a_frame_without_boxes():
    near = (0, 0, 80, 100)
    scores = score_tracks(table(*track(1, range(3))), table(*track(7, [0, 2], near), *track(8, [2])))
    assert (scores.id_switches, scores.false_positives, scores.false_negatives) == (0, 1, 1)


def test_a_match_is_not_given_up_for_one_more_pair():
    truth = table(*track(1, [0, 1]), (0, 2, ELSEWHERE), (1, 2, (30, 0, 130, 100)))
    tracks = table((0, 7, BOX), (1, 7, (10, 0, 110, 100)), (1, 8, (-20, 0, 80, 100)))
    scores = score_tracks(truth, tracks)
    assert (scores.id_switches, scores.false_positives, scores.false_negatives) == (0, 1, 2)


def test_an_ignored_object_excuses_one_box_and_a_crowd_all_inside_it():
    crowd = (1000, 0, 2000, 500)
    truth = table((0, 1, BOX), (0, 2, ELSEWHERE), (0, 3, crowd), (0, 4, (1000, 0, 1100, 100)))
    inside = [(0, 20 + step, (1000 + 200 * step, 0, 1100 + 200 * step, 100)) for step in range(3)]
    tracks = table((0, 7, BOX), (0, 8, ELSEWHERE), (0, 9, (505, 0, 600, 100)), *inside)
    scores = score_tracks(truth, tracks, truth.track_ids == 2, truth.track_ids == 3)
    assert (scores.objects, scores.boxes, scores.false_positives, scores.false_negatives) == (2, 3, 1, 0)


def walkers(spacing):
    """MOT rows of six objects in 60 frames, and of tracks with noise, gaps and new ids."""
    random = np.random.RandomState(0)
    corners = np.arange(6)[:, None] * (spacing, 0) + random.normal(0, 1, (60, 6, 2)).cumsum(axis=0)
    truth = np.array([(frame, each, *corners[frame, each], 40, 40, 1) for frame in range(60) for each in range(6)])
    tracks = truth + np.pad(random.normal(0, 4, (360, 4)), [(0, 0), (2, 1)])
    tracks[:, mot.TRACK_ID] += 10 * (random.rand(60, 6) < 0.05).cumsum(axis=0).ravel()
    return truth, tracks[random.rand(360) < 0.8]


def test_overlapping_objects_score_as_in_trackeval():
    """The figures are those that TrackEval 1.3.0 gives for these rows."""
    assert figures(score_tracks(*map(mot.track_rows, walkers(spacing=8)))) == (0.3432836, 0.4385692, 0.6750000)


@pytest.mark.extended
def test_idf1_and_mota_are_those_of_motmetrics():
    """The objects are apart, since motmetrics, unlike TrackEval, prefers an earlier match after a gap too."""
    pytest.importorskip("motmetrics", reason="scripts/env installs it")
    truth, tracks = walkers(spacing=80)
    scores = score_tracks(mot.track_rows(truth), mot.track_rows(tracks))
    assert (scores.idf1, scores.mota, scores.id_switches) == pytest.approx(mot.score(truth, tracks, range(60)))
    assert min(scores.id_switches, scores.false_positives, scores.false_negatives) > 5
