"""The types that files store numbers in. Quantised ones are rewritten as our blocks without changing a value.

Five- and six-bit integers widen to eight, and so does MXFP4. The K types scale each block by a
float16 times a small integer, a product that float32 holds exactly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from saguaro.errors import ModelError
from saguaro.ops.quantize import Blocks

Bytes = NDArray[Any]  # uint8, with a row for each stored block
# Codes, scales and offsets, in the order of the weights.
Unpacked = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]


def _half(raw: Bytes, at: int) -> NDArray[np.float16]:
    return raw[:, at : at + 2].view(np.float16)


def _fields(raw: Bytes, run: int, bits: int) -> Bytes:
    """Each `run` bytes hold several runs of weights, the first in their lowest bits."""
    words = np.ascontiguousarray(raw).view(np.uint64).reshape(len(raw), -1, run // 8)  # eight bytes at a time
    mask = np.uint64((2**bits - 1) * 0x0101010101010101)
    fields = np.stack([words >> np.uint64(shift) & mask for shift in range(0, 8, bits)], 2)
    return fields.view(np.uint8).reshape(len(raw), -1)


def _five_bits(raw: Bytes) -> Bytes:
    codes: Bytes = _fields(raw[:, 4:], 16, 4) | np.unpackbits(raw[:, :4], 1, bitorder="little") * 16
    return codes


def _k_blocks(raw: Bytes, codes: Bytes) -> Unpacked:
    """Eight scales and eight minimums of six bits lie in twelve bytes. The last four borrow the first's top bits."""
    scales, minimums, rest = raw[:, 4:8], raw[:, 8:12], raw[:, 12:16]
    factors = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    floors = np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4])
    return codes, _half(raw, 0).astype(np.float32) * factors, -(_half(raw, 2).astype(np.float32) * floors)


def _q6_k(raw: Bytes) -> Unpacked:
    codes = (_fields(raw[:, :128], 64, 4) | _fields(raw[:, 128:192], 32, 2) * 16) - 32
    return codes, _half(raw, 208).astype(np.float32) * raw[:, 192:208].view(np.int8), None


# The values of MXFP4's sixteen codes, doubled so that they are whole.
_MXFP4_VALUES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def _mxfp4(raw: Bytes, codes: Bytes) -> Unpacked:
    """A block's first byte is the exponent of its scale."""
    return _MXFP4_VALUES[codes], np.ldexp(np.float32(1), raw[:, :1].astype(np.int32) - 128), None


class NumberType(NamedTuple):
    name: str
    weights: int  # in a stored block
    size: int  # its bytes
    dtype: torch.dtype = torch.float16  # of the model's other numbers
    unpack: Callable[[Bytes], Unpacked] | None = None
    bits: int = 0  # of our codes
    remedy: str = ""  # for a type that we cannot read

    def check(self, tensor: str) -> None:
        if self.remedy:
            raise ModelError(f"{tensor} has the type {self.name}, which is not supported; {self.remedy}")

    def read(self, raw: Bytes) -> torch.Tensor | Blocks:
        """From the bytes of whole rows, [rows, bytes]."""
        if self.unpack is None:
            return torch.from_numpy(raw).view(self.dtype)
        codes, scales, offsets = self.unpack(raw.reshape(-1, self.size))

        def by_row(x: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(x)).view(len(raw), -1)

        whole = by_row(codes.view(np.int8))
        blocks = whole.unflatten(1, (scales.size // len(raw), -1))
        return Blocks(blocks, by_row(scales), None if offsets is None else by_row(offsets), self.bits, whole.shape[1])

    @property
    def loaded_bits(self) -> float:
        assert self.unpack is not None
        _, scales, offsets = self.unpack(np.zeros((1, self.size), np.uint8))
        return self.bits + 8 * scales.nbytes * (1 if offsets is None else 2) / self.weights


def _quantized(name: str, weights: int, size: int, bits: int, unpack: Callable[[Bytes], Unpacked]) -> NumberType:
    return NumberType(name, weights, size, torch.float16, unpack, bits)


# By their numbers in GGUF.
TYPES = {
    0: NumberType("F32", 1, 4, torch.float32),
    1: NumberType("F16", 1, 2),
    30: NumberType("BF16", 1, 2, torch.bfloat16),
    8: _quantized("Q8_0", 32, 34, 8, lambda raw: (raw[:, 2:], _half(raw, 0), None)),
    2: _quantized("Q4_0", 32, 18, 4, lambda raw: (_fields(raw[:, 2:], 16, 4) - 8, _half(raw, 0), None)),
    3: _quantized("Q4_1", 32, 20, 4, lambda raw: (_fields(raw[:, 4:], 16, 4), _half(raw, 0), _half(raw, 2))),
    6: _quantized("Q5_0", 32, 22, 8, lambda raw: (_five_bits(raw[:, 2:]) - 16, _half(raw, 0), None)),
    7: _quantized("Q5_1", 32, 24, 8, lambda raw: (_five_bits(raw[:, 4:]), _half(raw, 0), _half(raw, 2))),
    12: _quantized("Q4_K", 256, 144, 4, lambda raw: _k_blocks(raw, _fields(raw[:, 16:], 32, 4))),
    13: _quantized(
        "Q5_K",
        256,
        176,
        8,
        lambda raw: _k_blocks(raw, _fields(raw[:, 48:], 32, 4) | _fields(raw[:, 16:48], 32, 1) * 16),
    ),
    14: _quantized("Q6_K", 256, 210, 8, _q6_k),
    39: _quantized("MXFP4", 32, 17, 8, lambda raw: _mxfp4(raw, _fields(raw[:, 1:], 16, 4))),
}
# Here each byte holds two neighbours.
SAFETENSORS_MXFP4 = TYPES[39]._replace(unpack=lambda raw: _mxfp4(raw, np.stack([raw[:, 1:] & 15, raw[:, 1:] >> 4], 2)))


def gguf_type(number: int) -> NumberType:
    if number in TYPES:
        return TYPES[number]
    known = ", ".join(kind.name for kind in TYPES.values())
    return NumberType(name_of(number), 1, 0, remedy=f"use a file such as Q4_K_M, made only of {known}")


def safetensors_type(name: str) -> NumberType:
    plain = {kind.name: kind for kind in TYPES.values() if kind.unpack is None}
    return plain.get(name) or NumberType(
        name, 1, 0, remedy=f"only {', '.join(plain)} are, so use the original or a GGUF"
    )


def name_of(number: int) -> str:
    """For a refusal."""
    others = {9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4"}
    others |= dict(enumerate(("IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"), 16))
    return others.get(number, f"number {number}")
