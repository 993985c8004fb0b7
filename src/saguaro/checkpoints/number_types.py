"""The types that files store numbers in. Quantised ones are read into our blocks without changing a value."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Bytes
from saguaro.checkpoints import unpacking
from saguaro.checkpoints.unpacking import Unpacked
from saguaro.errors import ModelError
from saguaro.ops.blocks import FP4_LEVELS, Encoding, QuantizedBlocks


class NumberType(NamedTuple):
    name: str
    weights: int  # how many a stored block holds; 1 for a float type
    size: int  # the bytes of a stored block
    encoding: Encoding
    unpack: Callable[[Bytes], Unpacked] | None = None  # of a quantised type that is stored block by block
    remedy: str = ""  # for a type that we cannot read

    @property
    def is_quantized(self) -> bool:
        return self.encoding.bits > 0

    @property
    def dtype(self) -> str:
        """The float type of a model whose matrices are stored in this type."""
        return "float16" if self.is_quantized else self.encoding.number

    def check(self, tensor: str) -> None:
        if self.remedy:
            raise ModelError(f"{tensor} has the type {self.name}, which is not supported; {self.remedy}")

    def blocks(self, raw: Bytes) -> QuantizedBlocks:
        """From the bytes of whole rows, [rows, bytes]."""
        assert self.unpack is not None
        codes, scales, factors = self.unpack(raw.reshape(-1, self.size))
        blocks = QuantizedBlocks.of(self.encoding, codes.reshape(len(raw), -1), scales, factors)
        if self.encoding == NVFP4:  # our levels are doubled
            return replace(blocks, channel_scales=np.full(len(raw), 0.5, np.float32))
        return blocks


def _from_codebook(
    name: str, size: int, encoding: Encoding, scales_of: Callable[[Bytes], tuple[Bytes, Bytes]]
) -> NumberType:
    return NumberType(name, 256, size, encoding, unpacking.from_codebook(name, encoding, scales_of))


def _either_sign(*magnitudes: int) -> tuple[int, ...]:
    return *magnitudes, *(-one for one in magnitudes)


_IQ4 = Encoding(bits=4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
MXFP4 = Encoding("power_of_two", bits=4, levels=FP4_LEVELS)
NVFP4 = Encoding("float8", bits=4, block=16, levels=FP4_LEVELS)
_IQ3_S = Encoding(bits=4, levels=_either_sign(*range(1, 16, 2)), factor_bits=4, factor_step=2, factor_first=1)
_IQ3_XXS = _IQ3_S._replace(levels=_either_sign(4, 12, 20, 28, 36, 44, 52, 62), factor_step=1 / 2, factor_first=1 / 4)
_IQ2 = Encoding(bits=3, block=16, levels=_either_sign(8, 25, 43), factor_bits=4, factor_step=1 / 4, factor_first=1 / 8)
_IQ1 = _IQ2._replace(levels=_either_sign(1, 7, 9))
# Values are from -2 to 1, and so the negatives of these types' -1 to 2.
_TERNARY = Encoding(bits=2, factor_bits=4, factor_first=-1)

# By their numbers in GGUF.
TYPES = {
    0: NumberType("F32", 1, 4, Encoding("float32")),
    1: NumberType("F16", 1, 2, Encoding("float16")),
    30: NumberType("BF16", 1, 2, Encoding("bfloat16")),
    8: NumberType("Q8_0", 32, 34, Encoding(bits=8), unpacking.q8_0),
    2: NumberType("Q4_0", 32, 18, Encoding(bits=4), unpacking.q4_0),
    3: NumberType("Q4_1", 32, 20, Encoding(bits=4, has_offset=True), unpacking.q4_1),
    6: NumberType("Q5_0", 32, 22, Encoding(bits=5), unpacking.q5_0),
    7: NumberType("Q5_1", 32, 24, Encoding(bits=5, has_offset=True), unpacking.q5_1),
    20: NumberType("IQ4_NL", 32, 18, _IQ4, unpacking.q4_0),
    39: NumberType("MXFP4", 32, 17, MXFP4, unpacking.mxfp4),
    40: NumberType("NVFP4", 64, 36, NVFP4, unpacking.nvfp4),
    10: NumberType("Q2_K", 256, 84, Encoding(bits=2, block=16, has_offset=True, factor_bits=4), unpacking.q2_k),
    11: NumberType("Q3_K", 256, 110, Encoding(bits=3, block=16, factor_bits=6, factor_first=-32), unpacking.q3_k),
    12: NumberType("Q4_K", 256, 144, Encoding(bits=4, has_offset=True, factor_bits=6), unpacking.q4_k),
    13: NumberType("Q5_K", 256, 176, Encoding(bits=5, has_offset=True, factor_bits=6), unpacking.q5_k),
    14: NumberType("Q6_K", 256, 210, Encoding(bits=6, block=16, factor_bits=8, factor_first=-128), unpacking.q6_k),
    23: NumberType("IQ4_XS", 256, 136, _IQ4._replace(factor_bits=8, factor_first=-32), unpacking.iq4_xs),
    21: _from_codebook("IQ3_S", 110, _IQ3_S, unpacking.iq3_s_scales),
    18: _from_codebook("IQ3_XXS", 98, _IQ3_XXS, unpacking.iq3_xxs_scales),
    22: _from_codebook("IQ2_S", 82, _IQ2, unpacking.iq2_scales),
    17: _from_codebook("IQ2_XS", 74, _IQ2, unpacking.iq2_scales),
    16: _from_codebook("IQ2_XXS", 66, _IQ2, unpacking.iq2_xxs_scales),
    29: _from_codebook("IQ1_M", 56, _IQ1, unpacking.iq1_m_scales),
    19: _from_codebook("IQ1_S", 50, _IQ1, unpacking.iq1_s_scales),
    35: _from_codebook("TQ2_0", 66, _TERNARY, unpacking.ternary_scales),
    34: _from_codebook("TQ1_0", 54, _TERNARY, unpacking.ternary_scales),
}
SAFETENSORS_MXFP4 = TYPES[39]._replace(unpack=unpacking.mxfp4_in_pairs)


def gguf_type(number: int) -> NumberType:
    return TYPES.get(number) or NumberType(name_of(number), 1, 0, Encoding(), remedy="use a file such as Q4_K_M")


def safetensors_type(name: str) -> NumberType:
    plain = {kind.name: kind for kind in TYPES.values() if not kind.is_quantized}
    remedy = (
        f"a tensor with no scales must be one of {', '.join(plain)}, so use a GGUF of the model, or a 16-bit release"
    )
    return plain.get(name) or NumberType(name, 1, 0, Encoding(), remedy=remedy)


def name_of(number: int) -> str:
    """The name of a GGUF type that we cannot read, for the error that says so."""
    return {9: "Q8_1", 15: "Q8_K", 28: "F64", 41: "Q1_0"}.get(number, f"number {number}")
