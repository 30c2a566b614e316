"""The files that lie beside OWL-ViT's weights, on the Hugging Face hub or after transformers' `save_pretrained`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.descriptor import Descriptor

HUB_CONFIG = "config.json"
#: The names that the weights have in such a folder, the preferred one first.
HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
#: CLIP's tokenizer.json takes under 4 MiB.
MAX_FILE_BYTES = 32 << 20


def read_json(path: Path) -> dict[str, Any]:
    """Return the map in a JSON file. Raises InputError, which names it."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        content = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is no JSON ({one_line(error)}); download it again") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no map; download it again")
    return content


def is_open_vocabulary(descriptor: Descriptor) -> bool:
    """Return whether a model is an OWL-ViT, without loading it."""
    return descriptor.config is not None and _is_owlvit_config(Path(descriptor.config))


def _is_owlvit_config(path: Path) -> bool:
    with suppress(InputError):
        return os.path.isfile(path) and read_json(path).get("model_type") == "owlvit"
    return False


def find_config(weights: Path) -> Path | None:
    """Return the config that lies beside the weights, if they are an OWL-ViT's."""
    config = weights.with_name(HUB_CONFIG)
    is_hub_format = weights.suffix.lower() in (Path(name).suffix for name in HUB_WEIGHTS)
    return config if is_hub_format and _is_owlvit_config(config) else None


def tokenizer_files(config: Path) -> list[Path]:
    """Return the files of the tokenizer that goes with a config: one as transformers 5 saves it, or else two."""
    combined = config.with_name("tokenizer.json")
    return [combined] if os.path.exists(combined) else [config.with_name("vocab.json"), config.with_name("merges.txt")]
