"""How long training takes on a VOC folder with split lists, and what the exported model then scores.

python benchmarks/training.py bccd out --model ssd300

Further flags go to `jsk-dl train`. It trains on `train`, chooses on `val`, and reports on `test`: the trainer's own
figure, and that of `jsk-dl eval` on each engine. It exits 1 if they differ by more than 0.01.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

TOLERANCE = 0.01


def jsk_dl(*arguments):
    """Run a command, and return its JSON."""
    command = [sys.executable, "-m", "jsk_dl_perception", *map(str, arguments), "--no-cpu-fallback", "--json", "-"]
    return json.loads(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", default="cuda")
    options, flags = parser.parse_known_args()
    train, val, test = (options.data / f"ImageSets/Main/{name}.txt" for name in ("train", "val", "test"))
    began = time.monotonic()
    result = jsk_dl(
        "train", train, "--val", val, "--test", test, "-o", options.output, "--device", options.device, *flags
    )
    best = result["best"]
    metrics = {"the trainer": result["test"]}
    print(f"{time.monotonic() - began:.0f} s for {result['steps']} steps on {result['rung']}, from start to exit")
    print(f"best on val: epoch {best['epoch']:.0f}, AP50 {best['AP50']:.4f}, AP {best['AP']:.4f}")
    images = [options.data / f"JPEGImages/{name}.jpg" for name in test.read_text().split()]
    for device in dict.fromkeys((options.device, "cpu")):
        eval_flags = "--labels", options.data / "Annotations", "--model", result["model"], "--device", device
        metrics[f"jsk-dl eval on {device}"] = jsk_dl("eval", *images, *eval_flags)["metrics"]
    for title, scores in metrics.items():
        print(f"{len(images)} test images, {title}: AP50 {scores['AP50']:.4f}, AP {scores['AP']:.4f}")
    differences = [abs(scores[key] - result["test"][key]) for scores in metrics.values() for key in ("AP", "AP50")]
    sys.exit(max(differences) > TOLERANCE)


if __name__ == "__main__":
    main()
