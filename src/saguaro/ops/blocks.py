"""Weights as blocks of small integers, in a form that belongs to no back end.

A weight is `scale * value + offset`. A block of 16 or 32 consecutive inputs shares the scale and the offset.
In GPTQ, AWQ and FP8 the block is a *group* of any multiple of 32 inputs, and the inputs may be stored in another order.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Bytes, Floats, Ints

if TYPE_CHECKING:
    from torch import Tensor

# Weights as a checkpoint gives them. The name lets a module speak of them without importing torch.
AnyTensor: TypeAlias = "Tensor | QuantizedBlocks"

# A power of two is stored as one byte: its exponent plus 128. Only lists of token ids are whole numbers.
Number = Literal["float32", "float16", "bfloat16", "float8", "power_of_two", "int32", "int64"]
NUMBER_BYTES: dict[str, int] = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "power_of_two": 1}
# The values of a four-bit float, doubled so that they are whole.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# On a GPU, a scale serves at most this many inputs.
SLAB = 128
# The kernels read codes in pieces of this many inputs.
PIECE = 32
# In llama.cpp's K and IQ types, this many inputs share a scale, of which each block stores a factor.
SUPER_BLOCK = 256


class Encoding(NamedTuple):
    """How a matrix holds its weights. csrc/encodings.h lists those that have a CPU kernel."""

    number: Number = "float16"  # of the weights; or if those are codes, of their scales and offsets
    bits: int = 0  # of a code
    block: int = 32
    has_offset: bool = False
    # If there are levels, a code picks its value among them. Otherwise the value is the code less the zero point.
    levels: tuple[int, ...] = ()
    # If there are factors, a super-block has one scale and one offset, and each block stores factors of these.
    factor_bits: int = 0
    # A scale's factor that is stored as n is first + n * step.
    factor_step: float = 1.0
    factor_first: float = 0.0
    has_zero_points: bool = False  # each group has its own, in place of the middle code
    is_float: bool = False  # a code is an FP8 number

    @property
    def has_groups(self) -> bool:
        return self.has_zero_points or self.is_float

    @property
    def level_bits(self) -> int:
        """The bits that a level's value takes, or 0 without levels.

        Small levels are marked as 5 bits, since without VNNI their products take half the time.
        """
        if not self.levels:
            return 0
        return 5 if self.bits == 4 and not self.factor_bits and max(map(abs, self.levels)) < 16 else 8

    @property
    def zero_point(self) -> int:
        """What is added to a signed value to make it an unsigned code."""
        bits = self.level_bits or self.bits
        return 0 if self.has_offset and bits < 8 else 1 << (bits - 1)

    @property
    def span(self) -> int:
        """The inputs whose codes are stored together with their scales."""
        return SUPER_BLOCK if self.factor_bits else max(PIECE, self.block)

    @property
    def bits_per_weight(self) -> float:
        number_bits = 8 * NUMBER_BYTES[self.number]
        if not self.bits:
            return number_bits
        weights_per_scale = SUPER_BLOCK if self.factor_bits else self.block
        scale_bits = self.factor_bits / self.block + number_bits / weights_per_scale
        offset_bits = scale_bits if self.has_offset else 0
        zero_point_bits = 8 / self.block if self.has_zero_points else 0
        return self.bits + (scale_bits + offset_bits + zero_point_bits)

    @property
    def widened(self) -> "Encoding":
        """How GPUs hold it: with 4 or 8 bits, no levels but FP4's, and a float for each scale."""
        if self.has_groups:
            return self._replace(block=math.gcd(self.block, SLAB))
        if self.levels == FP4_LEVELS:
            return self._replace(number="bfloat16") if self.number == "power_of_two" else self
        # A float32 holds a float16 times a factor exactly.
        number: Number = "float16" if self.number == "float16" and not self.factor_bits else "float32"
        return Encoding(number, 4 if self.bits <= 4 and not self.levels else 8, self.block, self.has_offset)


@dataclass(frozen=True)
class QuantizedBlocks:
    encoding: Encoding
    inputs: int  # the last span may be padded
    codes: Bytes  # [outputs, spans, inputs of a span]
    # In these two, the third dimension has the scales, and then the offsets if there are any.
    scales: NDArray[Any]  # [outputs, spans, 1 or 2, blocks of a span], or with factors [..., 1]
    factors: Bytes  # [outputs, spans, 1 or 2, blocks of a span], or without factors [..., 0]
    zero_points: Bytes | None = None  # [outputs, spans]
    # [outputs]. FP8 scales have too little range, so with those each output has this further factor.
    channel_scales: Floats | None = None
    order: Ints | None = None  # the input that each stored weight multiplies, or -1 for none

    @staticmethod
    def of(
        encoding: Encoding, codes: Bytes, scales: list[NDArray[Any]], factors: list[Bytes] | None = None
    ) -> "QuantizedBlocks":
        """From arrays that each have a row for each output, and their contents in the order of the inputs."""
        outputs = len(codes)
        inputs = codes[0].size
        shape = (outputs, inputs // encoding.span, -1)
        by_span = np.stack([own.reshape(shape) for own in scales], 2)
        no_factors = np.empty((*by_span.shape[:3], 0), np.uint8)
        factors_by_span = np.stack([own.reshape(shape) for own in factors], 2) if factors else no_factors
        return QuantizedBlocks(encoding, inputs, codes.reshape(shape), by_span, factors_by_span)

    @staticmethod
    def stack(parts: "list[QuantizedBlocks]") -> "QuantizedBlocks":
        """The rows of all the parts, which have one encoding and one order."""
        names = ("codes", "scales", "factors", "zero_points", "channel_scales")
        held = [name for name in names if getattr(parts[0], name) is not None]
        stacked: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in held}
        return replace(parts[0], **stacked)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def stored_inputs(self) -> int:
        return self.inputs if self.order is None else len(self.order)

    def values(self) -> NDArray[np.int8]:
        """The signed value of each integer code, before any zero points, as [outputs, blocks, inputs of a block]."""
        encoding = self.encoding
        codes = self.codes.reshape(len(self.codes), -1, encoding.block)
        if encoding.levels:
            return np.array(encoding.levels, np.int8)[codes]
        return (codes - np.uint8(encoding.zero_point)).view(np.int8)

    def block_scales(self) -> list[Floats]:
        """Each block's scale, and its offset if it has one, as [outputs, blocks]."""
        encoding = self.encoding
        numbers = as_floats(self.scales, encoding.number)
        if encoding.factor_bits:
            factors = self.factors.astype(np.float32)
            factors[:, :, 0] = encoding.factor_first + factors[:, :, 0] * encoding.factor_step
            numbers = numbers * factors
        return [numbers[:, :, kind].reshape(len(numbers), -1) for kind in range(numbers.shape[2])]

    def dequantize(self) -> Floats:
        scales, *offsets = self.block_scales()
        values: NDArray[Any] = as_floats(self.codes, "float8") if self.encoding.is_float else self.values()
        if self.zero_points is not None:
            values = self.codes - self.zero_points[..., None].astype(np.float32)
        weight: Floats = sum((own[..., None] for own in offsets), values * scales[..., None])
        weight = weight.reshape(len(weight), -1)
        if self.channel_scales is not None:
            weight = weight * self.channel_scales[:, None]
        return weight[:, : self.inputs] if self.order is None else weight[:, self._places()]

    def columns(self, inputs: Ints) -> "QuantizedBlocks | Floats":
        """The weights of these inputs. A cut that goes through a span gives the same values in a wider form."""
        if self.encoding.has_groups:
            return self._columns_of_groups(inputs)
        span = self.encoding.span
        kept = inputs[::span] // span
        if np.array_equal(inputs, (kept[:, None] * span + np.arange(span)).ravel()):
            codes, scales, factors = (array[:, kept] for array in (self.codes, self.scales, self.factors))
            return replace(self, inputs=len(inputs), codes=codes, scales=scales, factors=factors)
        if self.encoding.factor_bits:
            return self._without_factors().columns(inputs)
        return self.dequantize()[:, inputs]

    def _places(self) -> Ints:
        """Where each input's weight is stored."""
        if self.order is None:
            return np.arange(self.inputs)
        return self.order.argsort()[-self.inputs :]

    def _columns_of_groups(self, inputs: Ints) -> "QuantizedBlocks":
        places = self._places()[inputs]
        block = math.gcd(self.encoding.block, int(places[0]))
        if self.order is None and block % PIECE == 0 and (np.diff(places) == 1).all():
            return self._gathered(np.append(places, np.full(-len(places) % block, -1)), block, len(inputs), None)

        # What is left of each group is filled up to whole pieces.
        by_place = places.argsort()
        groups = np.split(by_place, np.flatnonzero(np.diff(places[by_place] // self.encoding.block)) + 1)
        order = np.concatenate([np.append(own, np.full(-len(own) % PIECE, -1)) for own in groups])
        if self.order is not None:
            # Experts must have one size, whatever their orders, so all get the most that any order could take.
            most = (len(inputs) + (PIECE - 1) * self.codes.shape[1]) // PIECE * PIECE
            order = np.append(order, np.full(most - len(order), -1))
        return self._gathered(np.where(order < 0, -1, places[order]), PIECE, len(inputs), order)

    def _gathered(self, places: Ints, block: int, inputs: int, order: Ints | None) -> "QuantizedBlocks":
        """The weights at these places, as groups of a new length. Each new group lies within an old one."""
        places = np.maximum(places, 0)
        groups = places[::block] // self.encoding.block
        return replace(
            self,
            encoding=self.encoding._replace(block=block),
            inputs=inputs,
            codes=self.codes.reshape(len(self.codes), -1)[:, places].reshape(len(self.codes), -1, block),
            scales=self.scales[:, groups],
            factors=self.factors[:, groups],
            zero_points=None if self.zero_points is None else self.zero_points[:, groups],
            order=order,
        )

    def _without_factors(self) -> "QuantizedBlocks":
        """The same weights with a float scale for each block. It uses one of two encodings, to need few kernels."""
        narrow = Encoding("float32", bits=4, has_offset=True)
        encoding = narrow if self.encoding.widened == narrow else narrow._replace(bits=8, block=16)
        scales, *offsets = self.block_scales()
        both = [scales, offsets[0] if offsets else np.zeros_like(scales)]
        codes = self.values().view(np.uint8) + np.uint8(encoding.zero_point)
        repeats = self.encoding.block // encoding.block
        return replace(
            QuantizedBlocks.of(encoding, codes, [own.repeat(repeats, 1) for own in both]), inputs=self.inputs
        )


def as_floats(stored: NDArray[Any], number: Number) -> Floats:
    """numpy has neither bfloat16 nor FP8, so those come as their bits."""
    floats: Floats
    if number == "power_of_two":
        floats = np.ldexp(np.float32(1), stored.astype(np.int32) - 128)
    elif number == "bfloat16":
        floats = (stored.astype(np.uint32) << 16).view(np.float32)
    elif number == "float8":
        # With its sign and its other bits moved to where a float16 has them, it is 256 times too small.
        halves = stored.view(np.int8).astype(np.int16) << 7 & ~0x4000
        floats = halves.view(np.float16).astype(np.float32) * 256
    else:
        floats = stored.astype(np.float32)
    return floats
