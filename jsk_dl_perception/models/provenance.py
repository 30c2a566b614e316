"""What was settled about a model, and on whose word."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..errors import InputError
from .descriptor import Descriptor, Input

FILE, DESCRIPTOR, ASSUMPTION = "file", "descriptor", "assumption"
_PLAIN = Input(channels="rgb", mean=(0,) * 3, std=(1,) * 3, resize="stretch", pad=114)


@dataclass(frozen=True)
class Provenance:
    """`input` has no gaps. `origins` covers its keys, `head` and `nms_thresh`."""

    head: str
    input: Input
    origins: dict[str, str]
    # A warning about an assumption that is often wrong.
    caution: str = ""

    def with_from_file(self, keys: Iterable[str]) -> "Provenance":
        """The same, after more has been found in the file."""
        return replace(self, origins=self.origins | dict.fromkeys(keys, FILE))


def settle(descriptor: Descriptor, head: str, in_file: Input, assumed: Input, *, flexible: bool = False) -> Provenance:
    """The descriptor wins over the file, and the file over assumptions. A `flexible` model takes any size."""
    if descriptor.head not in (None, head):
        raise InputError(f"a file of this format has the head {head}, not {descriptor.head}")
    sources = {DESCRIPTOR: descriptor.input, FILE: in_file, ASSUMPTION: assumed.over(_PLAIN)}
    form = descriptor.input.over(in_file.over(sources[ASSUMPTION]))
    if form.depth != in_file.depth:
        kind = "grey" if in_file.depth == 1 else "colour"
        raise InputError(f"it takes a {kind} image, but input.channels is {form.channels}")
    if form.resize == "short_side" and not flexible:
        raise InputError(f"input.resize short_side gives each frame its own size, which this {head} cannot follow")
    origins = {
        key: next((origin for origin, source in sources.items() if getattr(source, key) is not None), ASSUMPTION)
        for key in vars(form)
    }
    return Provenance(
        head, form, {"head": DESCRIPTOR if descriptor.head else FILE, "nms_thresh": ASSUMPTION, **origins}
    )
