"""How the CPU kernels want a matrix to lie in memory. The layout is the same for every instruction set.

A matrix is cut into panels of LANES output channels. A panel is one forward stream over the inputs,
in which each vector lane belongs to one channel:

- float32, float16: [input][lane].
- bfloat16: [input pair][lane][2], so that a shift and a mask each make a float32 vector.
- codes: for each span, its scales and offsets as [number][lane], then its factors as one run of fields, then
  a run of fields for each piece of 32 codes.
- groups: for each group, its scales as [lane] and any zero points as [lane], then its codes. Integers are a run of
  fields for each piece, and FP8 lies as [input pair][lane][2]. The last group stops where the inputs do.

A run of fields is [word][lane][4 bytes], and a byte belongs to one field of a group of four. Narrow fields of
consecutive groups share the bytes, the first in the lowest bits. Fields of 3, 5 or 6 bits are two runs: their
low 2 or 4 bits, and then the rest.
"""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saguaro.arrays import Bytes
from saguaro.ops import _native
from saguaro.ops.blocks import PIECE, Encoding, Number, QuantizedBlocks
from saguaro.ops.cpu_memory import Packed

LANES = _native.LANES


def pack(weight: Tensor | QuantizedBlocks, bias: Tensor | None) -> Packed:
    outputs, inputs = weight.shape
    biases = None if bias is None else _with_whole_strips(bias.float().numpy())
    if isinstance(weight, QuantizedBlocks):
        panels = _pack_groups(weight) if weight.encoding.has_groups else _pack_blocks(weight)
        scales = None if weight.channel_scales is None else _with_whole_strips(weight.channel_scales)
        order = None if weight.order is None else weight.order.astype(np.int32)
        return Packed(weight.encoding, outputs, inputs, panels, biases, scales, order)
    number = cast(Number, str(weight.dtype).removeprefix("torch."))
    return Packed(Encoding(number), outputs, inputs, _pack_floats(weight), biases)


def _pack_floats(weight: Tensor) -> Bytes:
    if extra := -weight.shape[1] % LANES:
        weight = torch.nn.functional.pad(weight, (0, extra))
    words = weight.contiguous().view(torch.int16 if weight.dtype == torch.float16 else torch.int32)
    panels = _by_lane(words.numpy()[:, None])
    return panels.reshape(len(panels), -1)


def _pack_blocks(weight: QuantizedBlocks) -> Bytes:
    encoding = weight.encoding
    outputs, spans, _ = weight.codes.shape
    parts = [weight.scales]
    if encoding.factor_bits:
        parts.append(_run_of(weight.factors.reshape(outputs, spans, -1), encoding.factor_bits))
    parts.append(_run_of(weight.codes.reshape(outputs, spans, -1, PIECE), encoding.bits))
    panels = np.concatenate([_by_lane(part.reshape(outputs, spans, -1)) for part in parts], 2)
    return panels.reshape(len(panels), -1)


def _pack_groups(weight: QuantizedBlocks) -> Bytes:
    encoding = weight.encoding
    outputs, groups, _ = weight.codes.shape
    if weight.zero_points is None:
        parts = [weight.scales, np.ascontiguousarray(weight.codes).view(np.int16)]
    else:
        codes = _run_of(weight.codes.reshape(outputs, groups, -1, PIECE), encoding.bits)
        parts = [weight.scales, weight.zero_points, codes]
    panels = np.concatenate([_by_lane(part.reshape(outputs, groups, -1)) for part in parts], 2)
    panels = panels.reshape(len(panels), -1)
    step = LANES if encoding.is_float else PIECE
    unused_inputs = (groups * encoding.block - weight.stored_inputs) // step * step
    return np.ascontiguousarray(panels[:, : panels.shape[1] - unused_inputs * LANES * encoding.bits // 8])


def _run_of(fields: Bytes, bits: int) -> NDArray[np.int32]:
    """Packs the last dimension into words."""
    if 8 % bits:
        low = 4 if bits > 4 else 2
        return np.concatenate([_run_of(fields & ((1 << low) - 1), low), _run_of(fields >> low, bits - low)], -1)
    groups = np.ascontiguousarray(fields).view(np.int32)
    sharing = 8 // bits
    words = groups[..., ::sharing]
    for index in range(1, sharing):
        words = words | (groups[..., index::sharing] << (index * bits))
    return words


def _by_lane(numbers: NDArray[Any]) -> Bytes:
    """From [output, span, number] to [panel, span, the bytes of [number][lane]]."""
    lanes = torch.from_numpy(_with_whole_strips(numbers)).view(-1, LANES, *numbers.shape[1:])
    # torch transposes several times faster than numpy.
    panels: Bytes = lanes.permute(0, 2, 3, 1).contiguous().flatten(2).numpy().view(np.uint8)
    return panels


def _with_whole_strips(array: NDArray[Any]) -> NDArray[Any]:
    """Pads the outputs with zeros up to whole strips. A strip is the panels that a kernel takes at once."""
    extra = -len(array) % (LANES * _native.STRIP_PANELS)
    return np.pad(array, [(0, extra), *[(0, 0)] * (array.ndim - 1)]) if extra else np.ascontiguousarray(array)
