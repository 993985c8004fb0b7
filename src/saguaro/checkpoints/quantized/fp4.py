"""NVFP4 and MXFP4: two four-bit floats in a byte, the even input first, and a byte of scale for each short block."""

import math
from dataclasses import replace

import numpy as np

from saguaro.arrays import Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.number_types import MXFP4, NVFP4
from saguaro.checkpoints.quantized.module import FLOATS, Joined, Module, fields, floats, rows_of
from saguaro.ops.blocks import PIECE, Encoding, QuantizedBlocks


def read_nvfp4(module: Module) -> Joined:
    """compressed-tensors divides by a scale for the whole tensor, and ModelOpt multiplies by one."""
    is_divisor = module.has("weight_packed")
    codes = module.take("weight_packed" if is_divisor else "weight", "U8", dimensions=2)
    scales = module.take("weight_scale", "F8_E4M3", dimensions=2)
    overall = module.take("weight_global_scale" if is_divisor else "weight_scale_2", *FLOATS)
    module.require(math.prod(overall.shape) == 1)
    joined = _joined(module, "NVFP4", NVFP4, codes, scales)

    def read_rows(rows: Ints) -> QuantizedBlocks:
        factor = 1 / floats(overall) if is_divisor else floats(overall)
        # Our levels are doubled.
        return replace(joined.read_rows(rows), channel_scales=np.full(len(rows), factor.item() / 2, np.float32))

    return replace(joined, read_rows=read_rows)


def read_mxfp4(module: Module) -> Joined:
    codes = module.take("weight_packed", "U8", dimensions=2)
    return _joined(module, "MXFP4", MXFP4, codes, module.take("weight_scale", "U8", "F8_E8M0", dimensions=2))


def read_mxfp4_stack(module: Module) -> Joined:
    """As gpt-oss has its experts. The codes have a further dimension for the 16 bytes of a block."""
    codes = module.take("_blocks", "U8")
    module.require(len(codes.shape) > 2)
    codes = replace(codes, shape=(*codes.shape[:-2], math.prod(codes.shape[-2:])))
    return _joined(module, "MXFP4", MXFP4, codes, module.take("_scales", "U8"))


def _joined(module: Module, name: str, encoding: Encoding, codes: Entry, scales: Entry) -> Joined:
    inputs = 2 * codes.shape[-1]
    module.require(scales.shape == (*codes.shape[:-1], inputs / encoding.block))
    padding = -inputs % PIECE

    def read_rows(rows: Ints) -> QuantizedBlocks:
        own_codes = np.pad(fields(rows_of(codes, rows), 4), ((0, 0), (0, padding)))
        own_scales = np.pad(rows_of(scales, rows), ((0, 0), (0, padding // encoding.block)))
        if encoding == NVFP4:  # the kernels' scales have no sign, so the codes take it
            own_codes ^= np.repeat(own_scales >> 7 << 3, encoding.block, axis=1)
            own_scales &= 127
        return replace(QuantizedBlocks.of(encoding, own_codes, [own_scales]), inputs=inputs)

    return module.joined(name, (*codes.shape[:-1], inputs), encoding, read_rows)
