"""A summary in words, for the terminal and the report alike."""

from typing import Any

Summary = dict[str, Any]


def number(value: float | None, digits: int = 3) -> str:
    """A figure, or a dash for one that does not exist."""
    return "-" if value is None else f"{value:.{digits}f}"


def detector_title(summary: Summary) -> str:
    """The model and how it ran, or where the detections came from."""
    if not summary["model"]:
        return f"the detections recorded on {summary['detections']}"
    resize = summary["protocol"]["resize"] + " with match_aspect" * summary["protocol"]["match_aspect"]
    return f"{summary['model']['name']} on {summary['device']}, {summary['precision']}, {resize}"


def cautions(*summaries: Summary) -> list[tuple[str, list[str]]]:
    """All that a reader should know before trusting the figures: a heading, and the cases under it."""
    merged: dict[str, list[str]] = {}
    for heading, cases in (caution for summary in summaries for caution in _cautions(summary)):
        known = set(merged.setdefault(heading, []))
        merged[heading] += [case for case in cases if case not in known]
    return [(heading, cases) for heading, cases in merged.items() if cases]


def _cautions(summary: Summary) -> list[tuple[str, list[str]]]:
    sources = summary["sources"]
    frames = summary["frames"]
    labels = summary["labels"]

    def of_all(key: str) -> list[str]:
        return [text for source in sources for text in source[key]]

    failed = [source["error"] for source in sources if source["error"]]
    found = [
        (f"partial: {len(failed)} of {len(sources)} recordings could not be read", failed),
        ("partial: only what is whole was used", of_all("losses")),
        (f"{frames['skipped']} of {frames['read']} frames were skipped", of_all("skipped")),
        ("odd in the recorded detections", of_all("notes")),
    ]
    if labels:
        marked = [f"{count} frames carry the mark"] if (count := labels["model_labelled_frames"]) else []
        found += [
            ("labelled, but no such frame was found", labels["unmatched"]),
            ("odd in the labels", labels["problems"]),
            ("classes that only the labels have", labels["classes_only_in_labels"]),
            ("classes that only the detector has, which are not scored", labels["classes_only_in_detector"]),
            ("the labels are model-labelled, so the figures show agreement with that model", marked),
        ]
    return found


def lines(summary: Summary) -> list[str]:
    """The main figures."""
    frames = summary["frames"]
    metrics = summary["metrics"]
    protocol = summary["protocol"]
    text = [detector_title(summary), "frames: " + ", ".join(f"{count} {key}" for key, count in frames.items())]
    if latency := summary["timing"]["latency_ms"]:
        times = f"median {latency['median']:.2f} ms, p99 {latency['p99']:.2f} ms"
        text.append(f"latency, keeping scores above {protocol['score_thresh']:g}: {times}")
    if not metrics:
        found = ", ".join(f"{count} {name}" for name, count in summary["counts"].items())
        return [*text, f"found above {protocol['working_thresh']:g}: {found or 'nothing'}"]
    for start in ("AP", "AR"):
        text.append("  ".join(f"{key} {number(value)}" for key, value in metrics.items() if key.startswith(start)))
    voc = ", ".join(f"{number(value)} over {key.replace('_', ' ')}" for key, value in metrics["voc"].items())
    text.append(f"VOC AP at IoU {protocol['iou_thresh']:g}: {voc}")
    for title, point in (("working threshold", metrics["working"]), ("best F1", metrics["best_f1"])):
        if point:
            shares = ", ".join(f"{key} {number(point[key.lower()])}" for key in ("precision", "recall", "F1"))
            text.append(f"{title}, score above {point['score_thresh']:g}: {shares}")
    return text


def verdict(summary: Summary) -> list[str]:
    """What a comparison comes to."""
    text = []
    for key in ("AP", "AP50") if (difference := summary["difference"]) else ():
        line = f"{key} of B less A: {difference[key]['value']:+.4f}"
        if difference[key]["interval"] is None:
            text.append(f"{line}; there are too few labelled frames for an interval")
            continue
        low, high = difference[key]["interval"]
        better = "B is better" if low > 0 else "A is better" if high < 0 else "these frames do not tell them apart"
        text.append(f"{line}, {difference['confidence']:.0%} interval {low:+.4f} to {high:+.4f}: {better}")
    if all(latencies := [summary[side]["timing"]["latency_ms"] for side in "ab"]):
        text.append(f"B's median latency is {latencies[1]['median'] / latencies[0]['median']:.2f} times A's")
    return [*text, f"they disagree on {len(summary['disagreements'])} of {summary['a']['frames']['processed']} frames"]
