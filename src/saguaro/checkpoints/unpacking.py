"""Where the fields lie in the bytes of each quantised type. Each function gets a row for each stored block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Bytes
from saguaro.ops.blocks import Encoding, QuantizedBlocks


class Unpacked(NamedTuple):
    """All in the order of the weights. The lists have one array for the scales, and may have one for the offsets."""

    codes: Bytes
    scales: list[NDArray[Any]]
    factors: list[Bytes] | None = None


def _half(raw: Bytes, at: int) -> NDArray[np.float16]:
    return raw[:, at : at + 2].view(np.float16)


def _fields(raw: Bytes, run: int, bits: int) -> Bytes:
    """Each `run` bytes hold several runs of fields, the first in their lowest bits."""
    word = np.dtype(f"u{min(run, 8)}")  # several bytes at a time
    words = np.ascontiguousarray(raw).view(word).reshape(len(raw), -1, run // word.itemsize)
    mask = np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)
    fields = np.stack([words >> word.type(shift) & mask for shift in range(0, 8, bits)], 2)
    return fields.view(np.uint8).reshape(len(raw), -1)


def q8_0(raw: Bytes) -> Unpacked:
    return Unpacked(raw[:, 2:] ^ 128, [_half(raw, 0)])


def q4_0(raw: Bytes) -> Unpacked:
    return Unpacked(_fields(raw[:, 2:], 16, 4), [_half(raw, 0)])


def q4_1(raw: Bytes) -> Unpacked:
    return Unpacked(_fields(raw[:, 4:], 16, 4), [_half(raw, 0), _half(raw, 2)])


def _five_bits(raw: Bytes) -> Bytes:
    codes: Bytes = _fields(raw[:, 4:], 16, 4) | np.unpackbits(raw[:, :4], 1, bitorder="little") * 16
    return codes


def q5_0(raw: Bytes) -> Unpacked:
    return Unpacked(_five_bits(raw[:, 2:]), [_half(raw, 0)])


def q5_1(raw: Bytes) -> Unpacked:
    return Unpacked(_five_bits(raw[:, 4:]), [_half(raw, 0), _half(raw, 2)])


def mxfp4(raw: Bytes) -> Unpacked:
    return Unpacked(_fields(raw[:, 1:], 16, 4), [raw[:, :1]])


def mxfp4_in_pairs(raw: Bytes) -> Unpacked:
    """In safetensors each byte holds two neighbours."""
    return Unpacked(_fields(raw[:, 1:], 1, 4), [raw[:, :1]])


def nvfp4(raw: Bytes) -> Unpacked:
    """A scale is an unsigned eight-bit float, in which 127 stands for zero."""
    return Unpacked(_fields(raw[:, 4:], 8, 4), [np.where(raw[:, :4] == 127, 0, raw[:, :4] & 127)])


def q2_k(raw: Bytes) -> Unpacked:
    factors = [raw[:, :16] & 15, raw[:, :16] >> 4]
    return Unpacked(_fields(raw[:, 16:80], 32, 2), [_half(raw, 80), -_half(raw, 82)], factors)


def q3_k(raw: Bytes) -> Unpacked:
    codes = _fields(raw[:, 32:96], 32, 2) | _fields(raw[:, :32], 32, 1) * 4
    factors = _fields(raw[:, 96:104], 8, 4) | _fields(raw[:, 104:108], 4, 2) * 16
    return Unpacked(codes, [_half(raw, 108)], [factors])


def _with_six_bit_factors(raw: Bytes, codes: Bytes) -> Unpacked:
    """Twice eight factors lie in twelve bytes. The last four of each kind borrow the first four's top bits."""
    of_scales = raw[:, 4:8]
    of_offsets = raw[:, 8:12]
    rest = raw[:, 12:16]
    factors = [
        np.hstack([of_scales & 63, rest & 15 | of_scales >> 6 << 4]),
        np.hstack([of_offsets & 63, rest >> 4 | of_offsets >> 6 << 4]),
    ]
    return Unpacked(codes, [_half(raw, 0), -_half(raw, 2)], factors)


def q4_k(raw: Bytes) -> Unpacked:
    return _with_six_bit_factors(raw, _fields(raw[:, 16:], 32, 4))


def q5_k(raw: Bytes) -> Unpacked:
    return _with_six_bit_factors(raw, _fields(raw[:, 48:], 32, 4) | _fields(raw[:, 16:48], 32, 1) * 16)


def q6_k(raw: Bytes) -> Unpacked:
    codes = _fields(raw[:, :128], 64, 4) | _fields(raw[:, 128:192], 32, 2) * 16
    return Unpacked(codes, [_half(raw, 208)], [raw[:, 192:208] ^ 128])


def iq4_xs(raw: Bytes) -> Unpacked:
    factors = _fields(raw[:, 4:8], 1, 4) | _fields(raw[:, 2:4], 1, 2) * 16
    return Unpacked(_fields(raw[:, 8:], 16, 4), [_half(raw, 0)], [factors])


def from_codebook(
    name: str, encoding: Encoding, scales_of: Callable[[Bytes], tuple[Bytes, Bytes]]
) -> Callable[[Bytes], Unpacked]:
    """For a type that codes several weights at once. The gguf package decodes it, and each weight gets its own code.

    `scales_of` gives the two bytes of each super-block's scale, and its factors.
    """
    values = encoding.levels or [code - encoding.zero_point for code in range(2**encoding.bits)]
    code_of = np.zeros(256, np.uint8)
    code_of[list(values)] = range(len(values))

    def unpack(raw: Bytes) -> Unpacked:
        import gguf

        weights = gguf.dequantize(raw, gguf.GGMLQuantizationType[name]).reshape(len(raw), -1, encoding.block)
        scale_bytes, factors = scales_of(raw)
        scales = [_half(scale_bytes, 0)]
        factors = factors.repeat(weights.shape[1] // factors.shape[1], 1)
        [block_scales] = QuantizedBlocks.of(
            encoding, np.empty((len(raw), encoding.span), np.uint8), scales, [factors]
        ).block_scales()
        with np.errstate(invalid="ignore"):  # where a scale is zero, any code will do
            whole = (weights / block_scales[..., None]).astype(np.int8)
        return Unpacked(code_of[whole], scales, [factors])

    return unpack


def iq3_s_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw, _fields(raw[:, -4:], 1, 4)


def iq3_xxs_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw, raw[:, 69::4] >> 4


def iq2_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw, _fields(raw[:, -8:], 1, 4)


def iq2_xxs_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw, raw[:, 9::8] >> 4


def iq1_s_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw, raw[:, 35::2] >> 4 & 7


def iq1_m_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    """Each of the last four 16-bit words has four factors of three bits, and above them a quarter of the scale."""
    words = raw[:, -8:].view(np.uint16)
    quarters = raw[:, -7::2] >> 4
    factors = np.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], 2).astype(np.uint8)
    return np.ascontiguousarray(quarters[:, ::2] | quarters[:, 1::2] << 4), factors.reshape(len(raw), -1)


def ternary_scales(raw: Bytes) -> tuple[Bytes, Bytes]:
    return raw[:, -2:], np.zeros((len(raw), 1), np.uint8)
