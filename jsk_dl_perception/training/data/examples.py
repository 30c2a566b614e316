"""`Example`: an image file with its ground truth, and reading it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jsk_dl_perception.datasets.labels.annotations import Table, agreement_note
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Pixels, decode_image


@dataclass(frozen=True)
class Example:
    """One image with its ground truth."""

    path: Path
    size: tuple[int, int]
    #: The SHA-256 of the file.
    digest: bytes
    #: Rows of ANNOTATION_DTYPE, in pixels.
    objects: Table
    #: Whether a model made those, and nobody has corrected them.
    is_model_labelled: bool = False

    def read_pixels(self) -> Pixels:
        """Return the image as bgr8. Raises InputError if its file has gone or changed."""
        pixels, digest = read_image(self.path)
        if digest != self.digest:
            raise InputError(f"{self.path} has changed since the run began; put it back, and go on with --resume")
        return pixels


def metrics_note(examples: Sequence[Example]) -> str | None:
    """Return what must stand beside a score on these examples, if any is model-labelled."""
    return agreement_note(sum(example.is_model_labelled for example in examples), len(examples))


def read_image(path: Path) -> tuple[Pixels, bytes]:
    """Return the image as bgr8, and the SHA-256 of its file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode_image(data, str(path)), hashlib.sha256(data).digest()
