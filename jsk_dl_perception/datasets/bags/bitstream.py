"""What FFmpeg does not tell about H.264 and H.265 packets: whether one holds a picture, and whether one is missing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

_START_CODE = re.compile(b"\0\0\1(?=.)", re.DOTALL)
# Enough for an SPS up to the size of `frame_num`, with all its scaling lists.
_HEADER_BYTES = 1024
# The types of H.264's NAL units.
_SLICE = 1
_IDR_SLICE = 5
_SPS = 7
# By codec: the types of NAL units that hold a part of a picture, and those that hold parameter sets.
_PICTURE_TYPES = {"h264": range(1, 6), "hevc": range(32)}
_PARAMETER_SET_TYPES = {"h264": (7, 8), "hevc": (32, 33, 34)}
# The profiles whose SPS has no chroma format, bit depths or scaling lists: Baseline, Main and Extended.
_PLAIN_PROFILES = (66, 77, 88)
_CHROMA_444 = 3
_MAX_FRAME_NUM_BITS = 16
_MAX_SPS_COUNT = 32


def has_only_parameter_sets(data: bytes, codec: str) -> bool:
    """Return whether a packet is no frame, but the settings that some encoders send before a key frame."""
    first_bytes = (data[match.end()] for match in _START_CODE.finditer(data))
    types = {byte & 0x1F if codec == "h264" else byte >> 1 & 0x3F for byte in first_bytes}
    return types.isdisjoint(_PICTURE_TYPES[codec]) and not types.isdisjoint(_PARAMETER_SET_TYPES[codec])


class H264LossDetector:
    """Follows `frame_num`, which counts the pictures that others refer to (ITU-T H.264, 7.4.3).

    FFmpeg puts an older picture in the place of a lost one, and gives the smeared frames that follow as good ones.
    """

    def __init__(self) -> None:
        self._frame_num_bits = 0
        self._colour_plane_bits = 0
        self._last_reference: int | None = None

    def follows_loss(self, data: bytes) -> bool:
        """Return whether a picture is missing before this packet. It must be given every packet, in order."""
        # The decoder reports a header that is damaged.
        with suppress(ValueError):
            for unit_type, is_reference, bits in islice(_h264_units(data), _MAX_SPS_COUNT + 1):
                if unit_type == _SPS:
                    self._read_sps(bits)
                elif self._frame_num_bits:
                    return self._read_slice(bits, is_reference) and unit_type != _IDR_SLICE
        return False

    def _read_slice(self, bits: "_Bits", is_reference: bool) -> bool:
        """Read a slice's header, and return whether its `frame_num` leaves a gap."""
        bits.skip_codes(3)  # first_mb_in_slice, slice_type, pic_parameter_set_id
        bits.read(self._colour_plane_bits)
        frame_num = bits.read(self._frame_num_bits)
        last = self._last_reference
        # A picture that nothing refers to has the number after the last reference's.
        self._last_reference = frame_num if is_reference else frame_num - 1
        return last is not None and (frame_num - last) % (1 << self._frame_num_bits) > 1

    def _read_sps(self, bits: "_Bits") -> None:
        profile = bits.read(8)
        bits.read(16)  # constraint flags, level_idc
        bits.skip_codes(1)  # seq_parameter_set_id
        self._colour_plane_bits = 0
        if profile not in _PLAIN_PROFILES:
            is_444 = bits.read_code() == _CHROMA_444
            if is_444 and bits.read(1):
                self._colour_plane_bits = 2
            bits.skip_codes(2)  # bit depths
            bits.read(1)  # qpprime_y_zero_transform_bypass_flag
            if bits.read(1):
                _skip_scaling_lists(bits, 12 if is_444 else 8)
        self._frame_num_bits = min(bits.read_code() + 4, _MAX_FRAME_NUM_BITS)


class _Bits:
    """Reads the bits of a NAL unit. Raises ValueError past their end."""

    def __init__(self, data: bytes) -> None:
        # An encoder puts a 3 after two zeros, so that no start code arises.
        self._bits = "".join(f"{byte:08b}" for byte in data.replace(b"\0\0\3", b"\0\0"))
        self._position = 0

    def read(self, count: int) -> int:
        self._position += count
        if self._position > len(self._bits):
            raise ValueError("the header is cut off")
        return int(self._bits[self._position - count : self._position] or "0", 2)

    def read_code(self) -> int:
        """Read an unsigned Exp-Golomb code."""
        zeros = self._bits.index("1", self._position) - self._position
        return self.read(2 * zeros + 1) - 1

    def skip_codes(self, count: int) -> None:
        for _ in range(count):
            self.read_code()


def _h264_units(data: bytes) -> Iterator[tuple[int, bool, _Bits]]:
    """Yield the type of each SPS and slice, whether other pictures may refer to it, and its first bits."""
    for match in _START_CODE.finditer(data):
        start = match.end()
        unit_type = data[start] & 0x1F
        if unit_type in (_SLICE, _IDR_SLICE, _SPS):
            yield unit_type, bool(data[start] & 0x60), _Bits(data[start + 1 : start + _HEADER_BYTES])


def _skip_scaling_lists(bits: _Bits, count: int) -> None:
    for index in range(count):
        if not bits.read(1):
            continue
        # The first six lists are for 4x4 blocks. Each entry is a signed step from the last, and 0 ends a list early.
        scale = 8
        for _ in range(16 if index < 6 else 64):
            code = bits.read_code()
            scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
            if not scale:
                break
