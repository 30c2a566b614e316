"""OWL-ViT in `Detector.detect` beside transformers' processor and model in FP16, on the same 720p frames in one run.

    python benchmarks/against_transformers.py video.avi MODEL_FOLDER [--words 'a person,a car']

It needs PyTorch, transformers and a GPU. If the folder does not exist, a model of the catalog's size with seeded
weights is written there. Both tools start from pixels in host memory, and end with boxes there.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
import transformers
from frames import frames_720p, print_beside_peers, take_turns

from jsk_dl_perception import Detector

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support import owlvit


class Transformers:
    def __init__(self, folder, words, score_thresh):
        self._model = transformers.OwlViTForObjectDetection.from_pretrained(folder, dtype=torch.float16).cuda().eval()
        self._images = transformers.AutoImageProcessor.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._tokens = tokenizer(words, padding="max_length", max_length=16, return_tensors="pt").to("cuda")
        self._score_thresh = score_thresh
        self._embeddings = self._run(np.zeros((720, 1280, 3), np.uint8), "cpu").text_embeds

    def as_documented(self, rgb, resize_on="cpu"):
        return self._boxes(self._run(rgb, resize_on), rgb)

    @torch.inference_mode()
    def with_kept_embeddings(self, rgb):
        """Leave out the text's transformer, as a user who knows the model's methods can."""
        feature_map, _ = self._model.image_embedder(self._pixels(rgb, "cuda"))
        features = feature_map.flatten(1, 2)
        logits, _ = self._model.class_predictor(features, self._embeddings)
        outputs = argparse.Namespace(logits=logits, pred_boxes=self._model.box_predictor(features, feature_map))
        return self._boxes(outputs, rgb)

    def _pixels(self, rgb, resize_on):
        return self._images(rgb, device=resize_on, return_tensors="pt").pixel_values.to("cuda", torch.float16)

    @torch.inference_mode()
    def _run(self, rgb, resize_on):
        return self._model(**self._tokens, pixel_values=self._pixels(rgb, resize_on))

    def _boxes(self, outputs, rgb):
        (found,) = self._images.post_process_object_detection(outputs, self._score_thresh, [rgb.shape[:2]])
        return {name: values.cpu() for name, values in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--words", default="a person,a car,a dog")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    if not options.folder.exists():
        owlvit.write(options.folder, "base-patch32")

    frames = [cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in frames_720p(options.video)]
    with Detector(options.folder, label_names=options.words, precision="fp16", cpu_fallback=False) as detector:
        peer = Transformers(options.folder, list(detector.label_names), detector.score_thresh)
        peers = {
            "transformers": peer.as_documented,
            "transformers, resizing on the GPU": partial(peer.as_documented, resize_on="cuda"),
            "the same, with the text's embeddings kept": peer.with_kept_embeddings,
        }
        ours = partial(detector.detect, encoding="rgb8")
        print(f"{torch.cuda.get_device_name(0)}, transformers {transformers.__version__}, PyTorch {torch.__version__}")
        their_count = len(peer.as_documented(frames[0])["scores"])
        print(f"{len(detector.label_names)} words; {len(ours(frames[0]))} boxes, and {their_count} with no limit")
        print_beside_peers(take_turns({**peers, f"detect, {detector.rung}": ours}, frames, options.count), peers)


if __name__ == "__main__":
    main()
