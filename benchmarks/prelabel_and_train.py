"""From a word to a small model with no label by a person: OWL-ViT pre-labels two thirds of a video, a small YOLO is
trained on that, and both are scored against the real labels of the last third.

    python benchmarks/prelabel_and_train.py vtest.avi vtest.mot.txt FOLDER --small yolox-nano yolov8n.pt

A step whose result is in the folder is not run again, so the two models can run on different machines. The exit status
is 1 if a small model has under 90% of the large one's AP50.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cv2

from jsk_dl_perception.images.files import find_sources, read_frames

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support import mot

MIN_SHARE = 0.9
WORD = "person"


def jsk_dl(result, *arguments):
    if not result.exists():
        print("jsk-dl", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", "jsk_dl_perception", *map(str, arguments)], check=True)


def split_video(options):
    """Write the first two thirds as images, and the last third as images with the real labels."""
    folder = options.folder
    frames = [frame.pixels for frame in read_frames(*find_sources([options.video]))]
    truth = mot.track_rows(mot.read_rows(options.truth))
    labels = {"categories": [{"id": 1, "name": WORD}], "images": [], "annotations": []}
    for number, pixels in enumerate(frames, 1):
        is_held_out = number > len(frames) * 2 // 3
        path = folder / ("last" if is_held_out else "first") / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), pixels)
        if is_held_out:
            labels["images"].append({"id": number, "file_name": path.name})
            for left, top, right, bottom in truth.boxes[truth.frames == number].tolist():
                box = {"image_id": number, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
                labels["annotations"].append({"id": len(labels["annotations"]) + 1, **box})
    (folder / "truth.json").write_text(json.dumps(labels))


def score(folder, name, *model):
    """Print a model's scores on the last third, and return its AP50."""
    result = folder / f"{name}.json"
    jsk_dl(result, "eval", folder / "last", "--labels", folder / "truth.json", *model, "--json", result)
    summary = json.loads(result.read_text())
    metrics = summary["metrics"]
    print(
        f"{name}: AP50 {metrics['AP50']:.3f}, AP {metrics['AP']:.3f}; latency in ms {summary['timing']['latency_ms']}"
    )
    return metrics["AP50"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("truth")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--large", default="owlvit-base-patch32")
    parser.add_argument("--small", nargs="*", default=["yolox-nano"])
    options = parser.parse_args()
    folder = options.folder
    if not (folder / "truth.json").exists():
        split_video(options)

    large = ("--model", options.large, "--label-names", WORD)
    prelabels = folder / "prelabels"
    jsk_dl(prelabels / "instances.json", "extract", folder / "first", "-o", prelabels, *large)
    large_ap50 = score(folder, "large", *large)
    status = 0
    for model in options.small:
        run = folder / Path(model).stem
        jsk_dl(run / "model.yaml", "train", prelabels, "-o", run, "--model", model)
        share = score(folder, run.name, "--model", run / "model.yaml") / large_ap50
        print(f"{run.name} has {share:.1%} of the large model's AP50")
        status |= share < MIN_SHARE
    return status


if __name__ == "__main__":
    sys.exit(main())
