"""The integers of compressed-tensors: packed into words, or a byte each. Both lie as [outputs, inputs]."""

import math
from dataclasses import replace

import numpy as np

from saguaro.arrays import Bytes, Ints
from saguaro.checkpoints.quantized.module import (
    FLOATS,
    Joined,
    Module,
    fields,
    in_groups,
    number_of,
    order_of,
    rows_of,
    whole,
)
from saguaro.checkpoints.quantized.scales import ScaleGrid
from saguaro.checkpoints.quantized.scheme import Scheme
from saguaro.errors import ModelError
from saguaro.ops.blocks import Encoding, QuantizedBlocks


def read_integers(module: Module, scheme: Scheme) -> Joined:
    is_packed = module.has("weight_packed")
    if is_packed:
        stored = module.take("weight_packed", "I32", dimensions=2)
        shape = tuple(whole(module.take("weight_shape", "I64", "I32", dimensions=1)).tolist())
        module.require(len(shape) == 2 and shape[0] == stored.shape[0])
        bits = next((own for own in (4, 8) if math.ceil(shape[1] * own / 32) == stored.shape[1]), 0)
        if not bits:
            raise ModelError(f"{module.prefix}weight_packed has codes of neither 4 nor 8 bits, which is not supported")
    else:
        stored = module.take("weight", "I8", dimensions=2)
        shape, bits = stored.shape, 8
    outputs, inputs = shape
    scales = module.take("weight_scale", *FLOATS)
    grid = ScaleGrid.of(module, scales, shape, scheme.group_size)
    encoding = Encoding(number_of(scales), bits, grid.group_size, has_zero_points=True)
    zeros = (
        module.take("weight_zero_point", "I32", "I8")
        if scheme.has_zero_points or module.has("weight_zero_point")
        else None
    )
    if zeros:
        packed_shape = (math.ceil(outputs * bits / 32), grid.groups)
        module.require(zeros.shape == (packed_shape if zeros.type.name == "I32" else scales.shape))
    group_indices = (
        module.take("weight_g_idx", "I32", "I64", dimensions=1)
        if scheme.is_reordered or module.has("weight_g_idx")
        else None
    )
    module.require(group_indices is None or group_indices.shape == (inputs,))

    def unsigned(values: np.ndarray) -> Bytes:
        return values.view(np.uint8) + np.uint8(encoding.zero_point)

    def zero_points(rows: Ints) -> Bytes:
        if zeros is None:
            return np.full((len(rows), grid.groups), encoding.zero_point, np.uint8)
        if zeros.type.name == "I8":
            return unsigned(grid.pick(whole(zeros), rows))
        return fields(whole(zeros).T, bits).T[rows]  # packed along the outputs

    def read_rows(rows: Ints) -> QuantizedBlocks:
        codes = fields(rows_of(stored, rows), bits)[:, :inputs] if is_packed else unsigned(rows_of(stored, rows))
        order = order_of(module, group_indices, grid.group_size, scheme.is_reordered) if group_indices else None
        codes = codes if order is None else codes[:, order]
        return replace(in_groups(encoding, codes, grid.pick(whole(scales), rows), zero_points(rows)), order=order)

    return module.joined(f"INT{bits}", shape, encoding, read_rows)
