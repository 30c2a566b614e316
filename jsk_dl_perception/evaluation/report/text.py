"""Put summaries into words, for the terminal and the HTML reports alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from jsk_dl_perception.evaluation.comparison import ComparisonSummary, Gain, Gains
from jsk_dl_perception.evaluation.scoring.shape_choice import SHAPE_TITLES
from jsk_dl_perception.evaluation.summary import Summary

#: The metrics of tracks that are shown first.
TRACK_KEYS = ("HOTA", "IDF1", "MOTA")
_UNMARKING = "remove it from those that you have corrected, as docs/extract.md says"
_SETTINGS_IN_TITLE = ("match_aspect", "agnostic_nms", "roi", "ignore_mask", "tile_size")


class Caution(NamedTuple):
    """Something that a reader should know before trusting the metrics, and the cases of it."""

    heading: str
    cases: list[str]
    #: Whether it says that part of the recordings is missing from the result.
    is_partial: bool = False


def format_metric(value: float | None, digits: int = 3) -> str:
    """Return a number, or a dash for one that does not exist."""
    return "-" if value is None else f"{value:.{digits}f}"


def coco_keys(metrics: Mapping[str, Any], prefix: str = "A") -> list[str]:
    """Return the keys of COCO's metrics, or of those that start with `AP` or `AR`."""
    return [key for key in metrics if key.startswith(prefix)]


def overlap_name(metrics: Mapping[str, Any]) -> str:
    """Return what these metrics' thresholds are of."""
    return "OKS" if "sigmas" in metrics else "IoU"


def not_scored_lines(summary: Summary) -> list[str]:
    """Return why each kind of shape that only one side has, or that does not fit, has no metrics."""
    reasons = summary["labels"]["shapes_not_scored"] if summary["labels"] else {}
    return [f"{SHAPE_TITLES[key]} are not scored: {reason}" for key, reason in reasons.items()]


def detector_title(summary: Summary) -> str:
    """Return the model's name and how it ran, or where the detections came from."""
    if not summary["model"]:
        return f"the detections recorded on {summary['detections']}"
    protocol = summary["protocol"]
    title = f"{summary['model']['name']} on {summary['device']}, {summary['precision']}, {protocol['resize']}"
    values = {key: protocol.get(key) for key in _SETTINGS_IN_TITLE}
    settings = [key if value is True else f"{key} {value}" for key, value in values.items() if value]
    return f"{title} with {', '.join(settings)}" if settings else title


def cautions(*summaries: Summary) -> list[Caution]:
    """Return the cautions that have cases. A case that several summaries share stands once."""
    merged: dict[str, Caution] = {}
    for summary in summaries:
        for caution in _possible_cautions(summary):
            cases = merged.setdefault(caution.heading, caution._replace(cases=[])).cases
            known = set(cases)
            cases.extend(case for case in caution.cases if case not in known)
    return [caution for caution in merged.values() if caution.cases]


def _possible_cautions(summary: Summary) -> list[Caution]:
    recordings = summary["sources"]
    frames = summary["frames"]
    errors = [recording["error"] for recording in recordings if recording["error"]]
    losses = [loss for recording in recordings for loss in recording["losses"]]
    skipped = [reason for recording in recordings for reason in recording["skipped"]]
    notes = [note for recording in recordings for note in recording["notes"]]
    found = [
        Caution(f"partial: {len(errors)} of {len(recordings)} recordings could not be read", errors, is_partial=True),
        Caution("partial: only what is whole was used", losses, is_partial=True),
        Caution(f"{frames['skipped']} of {frames['read']} frames were skipped", skipped),
        Caution("odd in the recorded detections", notes),
    ]
    if labels := summary["labels"]:
        marked_count = labels["model_labelled_frames"]
        marked = [f"{marked_count} frames carry the mark; {_UNMARKING}"] if marked_count else []
        hidden_count = labels["objects_out_of_view"]
        hidden = [f"{hidden_count} objects"] if hidden_count else []
        found += [
            Caution("labelled, but outside roi or on ignore_mask, and so ignored", hidden),
            Caution("labelled, but no such frame was found", labels["unmatched"]),
            Caution("odd in the labels", labels["problems"]),
            Caution("classes that only the labels have", labels["classes_only_in_labels"]),
            Caution("classes that only the detector has, which are not scored", labels["classes_only_in_detector"]),
            Caution("the labels are model-labelled, so the figures show agreement with that model", marked),
        ]
    return found


def summary_lines(summary: Summary) -> list[str]:
    """Return the detector's title, and the main metrics."""
    protocol = summary["protocol"]
    frames = ", ".join(f"{count} {key}" for key, count in summary["frames"].items())
    lines = [detector_title(summary), f"frames: {frames}"]
    if latency := summary["timing"]["latency_ms"]:
        times = f"median {latency['median']:.2f} ms, p99 {latency['p99']:.2f} ms"
        lines.append(f"latency, keeping scores above {protocol['score_thresh']:g}: {times}")
    if summary["metrics"]:
        return lines + note_lines(summary) + _all_metric_lines(summary)
    found = ", ".join(f"{count} {name}" for name, count in summary["counts"].items())
    return [*lines, f"found above {protocol['working_thresh']:g}: {found or 'nothing'}"]


def note_lines(summary: Summary) -> list[str]:
    """Return the line that must stand above the metrics, if they are against model-labelled frames."""
    return [f"the figures show {summary['metrics_note']}"] if summary["metrics_note"] else []


def _all_metric_lines(summary: Summary) -> list[str]:
    """Return the boxes' metrics, and below them those of each kind of shape and of tracks."""
    metrics = summary["metrics"]
    iou_threshold = summary["protocol"]["iou_thresh"]
    lines = _metric_lines(metrics, iou_threshold)
    for key, title in SHAPE_TITLES.items():
        if key in metrics:
            lines += [f"{title}: {line}" for line in _metric_lines(metrics[key], iou_threshold)]
    if tracks := metrics.get("tracks"):
        shares = "  ".join(f"{key} {format_metric(tracks[key])}" for key in (*TRACK_KEYS, "DetA", "AssA"))
        lines.append(f"tracks: {shares}  id switches {tracks['id_switches']}")
    return lines + not_scored_lines(summary)


def _metric_lines(metrics: Mapping[str, Any], iou_threshold: float) -> list[str]:
    lines = []
    for prefix in ("AP", "AR"):
        lines.append("  ".join(f"{key} {format_metric(metrics[key])}" for key in coco_keys(metrics, prefix)))
    voc = ", ".join(f"{format_metric(ap)} over {points.replace('_', ' ')}" for points, ap in metrics["voc"].items())
    lines.append(f"VOC AP at {overlap_name(metrics)} {iou_threshold:g}: {voc}")
    lines.append(_operating_point_line("working threshold", metrics["working"]))
    if metrics["best_f1"]:
        lines.append(_operating_point_line("best F1", metrics["best_f1"]))
    return lines


def _operating_point_line(title: str, point: Mapping[str, float | None]) -> str:
    precision, recall, f1 = (format_metric(point[key]) for key in ("precision", "recall", "f1"))
    return f"{title}, score above {point['score_thresh']:g}: precision {precision}, recall {recall}, F1 {f1}"


def conclusions(summary: ComparisonSummary) -> list[str]:
    """Return what a comparison comes to: which is better, which is faster, and how often they disagree."""
    lines = []
    verdict = "agrees more with the model that labelled" if summary["metrics_note"] else "is better"
    if difference := summary["difference"]:
        gains_by_prefix: dict[str, Gains] = {"": difference}
        for key, title in SHAPE_TITLES.items():
            if key in difference:
                gains_by_prefix[f"{title}: "] = cast(Gains, difference.get(key))
        for prefix, gains in gains_by_prefix.items():
            lines.append(_gain_line(f"{prefix}AP", gains["AP"], difference["confidence"], verdict))
            lines.append(_gain_line(f"{prefix}AP50", gains["AP50"], difference["confidence"], verdict))
    labels_a = summary["a"]["labels"]
    labels_b = summary["b"]["labels"]
    if labels_a and labels_b and (labels_a["objects_out_of_view"] or labels_b["objects_out_of_view"]):
        lines.append(
            f"each is scored on the objects in its view: A on {labels_a['objects']}, B on {labels_b['objects']}"
        )
    lines += _track_gain_lines(summary["a"], summary["b"])
    latency_a = summary["a"]["timing"]["latency_ms"]
    latency_b = summary["b"]["timing"]["latency_ms"]
    if latency_a and latency_b:
        lines.append(f"B's median latency is {latency_b['median'] / latency_a['median']:.2f} times A's")
    lines.append(f"they disagree on {len(summary['disagreements'])} of {summary['a']['frames']['processed']} frames")
    return lines


def _track_gain_lines(a: Summary, b: Summary) -> list[str]:
    tracks_a = a["metrics"].get("tracks")
    tracks_b = b["metrics"].get("tracks")
    if not (tracks_a and tracks_b and tracks_a["objects"] and tracks_b["objects"]):
        return []
    gains = ", ".join(f"{key} {tracks_b[key] - tracks_a[key]:+.4f}" for key in TRACK_KEYS)
    return [f"tracks of B less A: {gains}; these have no interval"]


def _gain_line(metric: str, gain: Gain, confidence: float, verdict: str) -> str:
    line = f"{metric} of B less A: {gain['value']:+.4f}"
    if gain["interval"] is None:
        return f"{line}; there are too few labelled frames for an interval"
    low, high = gain["interval"]
    if low > 0:
        conclusion = f"B {verdict}"
    elif high < 0:
        conclusion = f"A {verdict}"
    else:
        conclusion = "these frames do not tell them apart"
    return f"{line}, {confidence:.0%} interval {low:+.4f} to {high:+.4f}: {conclusion}"
