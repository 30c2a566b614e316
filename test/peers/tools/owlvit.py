"""Run an OWL-ViT through transformers, and save its rows of x1, y1, x2, y2, score and class id for each image.

python owlvit.py MODEL_FOLDER ROWS.npz IMAGE... --words WORD... [--backend pil] [--save-again FOLDER]
"""

import argparse
import os

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, OwlViTForObjectDetection, OwlViTImageProcessor, OwlViTImageProcessorPil

PROCESSORS = {"torchvision": OwlViTImageProcessor, "pil": OwlViTImageProcessorPil}


def save_again(folder, model, tokenizer):
    """Save the model as transformers does today, and its weights also as the hub's older repositories have them."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.save(model.state_dict(), os.path.join(folder, "pytorch_model.bin"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("rows")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--words", nargs="+", required=True)
    parser.add_argument("--backend", choices=PROCESSORS, default="torchvision")
    parser.add_argument("--save-again")
    options = parser.parse_args()

    model, report = OwlViTForObjectDetection.from_pretrained(options.model, output_loading_info=True)
    assert not report["missing_keys"], report
    side = model.config.vision_config.image_size
    processor = PROCESSORS[options.backend](size={"height": side, "width": side})
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.save_again:
        save_again(options.save_again, model, tokenizer)
    tokens = tokenizer(options.words, padding="max_length", max_length=16, return_tensors="pt")
    rows = []
    for path in options.images:
        image = Image.open(path).convert("RGB")
        outputs = model.eval()(**tokens, **processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.001, target_sizes=[image.size[::-1]])
        rows.append(np.column_stack([found["boxes"], found["scores"], found["labels"]]))
    np.savez(options.rows, *rows)


if __name__ == "__main__":
    with torch.no_grad():
        main()
