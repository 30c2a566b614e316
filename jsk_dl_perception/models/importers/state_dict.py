"""A network's tensors by their names in PyTorch, from a safetensors file or from what `torch.save` has written."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.importers.pytorch.archive import Archive, CheckpointFile, as_tensor

# A safetensors file starts with the length of its header, which is JSON.
_HEADER_OFFSET = 8


class StateDict:
    """Tensors as float32. The InputError for one that is missing ends in `hint`."""

    def __init__(self, tensors: Mapping[str, NDArray[Any]], hint: str) -> None:
        self._tensors = tensors
        self._hint = hint

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        if name not in self._tensors:
            raise InputError(f"it has no tensor {name}; {self._hint}")
        return self._tensors[name].astype(np.float32, copy=False)

    def parameters(self, layer: str, parts: tuple[str, ...] = ("weight", "bias")) -> list[NDArray[np.float32]]:
        """Return these tensors of a layer."""
        return [self[f"{layer}.{part}"] for part in parts]

    def numbered_layers(self, prefix: str) -> list[str]:
        """Return `prefix.0`, `prefix.1` and so on, as far as there are tensors for them."""
        layers: list[str] = []
        while any(name.startswith(f"{prefix}.{len(layers)}.") for name in self._tensors):
            layers.append(f"{prefix}.{len(layers)}")
        return layers


def read_safetensors(path: str, hint: str) -> StateDict:
    """Read a safetensors file. Raises InputError."""
    try:
        return StateDict(load_file(path), hint)
    except (SafetensorError, TypeError) as error:
        raise InputError(f"it is cut off or no safetensors file ({error}); download it again") from None


def read_state_dict(path: str, hint: str) -> StateDict:
    """Read either kind of file. Raises InputError."""
    with CheckpointFile(path) as file:
        # By its content, since the worker's copy of a file has no suffix.
        if file.peek()[_HEADER_OFFSET:].startswith(b"{"):
            return read_safetensors(path, hint)
        archive = Archive(file)
        entries = archive.content if isinstance(archive.content, dict) else {}
        tensors = {str(name): as_tensor(value) for name, value in entries.items()}
        return StateDict({name: archive.read(tensor) for name, tensor in tensors.items() if tensor}, hint)
