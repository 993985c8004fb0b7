"""GPTQ and AWQ: integers packed into words, with a scale and a zero point for each group of inputs.

Both store a matrix as [inputs, outputs]. GPTQ packs consecutive inputs into a word, and AWQ eight outputs.
"""

from dataclasses import replace

import numpy as np

from saguaro.arrays import Bytes, Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.quantized.module import FLOATS, Joined, Module, fields, in_groups, number_of, order_of, whole
from saguaro.checkpoints.quantized.scheme import Scheme
from saguaro.errors import ModelError
from saguaro.ops.blocks import Encoding, QuantizedBlocks

# AWQ's words hold the outputs 0, 2, 4, 6, 1, 3, 5, 7. This is the field of each output.
_AWQ_FIELDS = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def read_gptq(module: Module, scheme: Scheme) -> Joined:
    words, zeros, scales = _tensors(module)
    groups, outputs = scales.shape
    bits = 32 * zeros.shape[1] // outputs
    if bits not in (4, 8):
        raise ModelError(f"{module.prefix}qweight has codes of {bits} bits, and only 4 and 8 are supported")
    inputs = words.shape[0] * 32 // bits
    module.require(words.shape[1] == outputs and zeros.shape == (groups, outputs * bits / 32))
    group_size = module.group_size(inputs, groups, scheme.group_size)
    encoding = Encoding(number_of(scales), bits, group_size, has_zero_points=True)
    group_indices = (
        module.take("g_idx", "I32", "I64", dimensions=1) if scheme.is_reordered or module.has("g_idx") else None
    )
    module.require(group_indices is None or group_indices.shape == (inputs,))

    def read_rows(rows: Ints) -> QuantizedBlocks:
        codes = fields(whole(words).T[rows], bits)
        order = order_of(module, group_indices, group_size, scheme.is_reordered) if group_indices else None
        zero_points = _gptq_zero_points(module, zeros, bits, scheme.packing).T[rows]
        blocks = in_groups(encoding, codes if order is None else codes[:, order], whole(scales).T[rows], zero_points)
        return replace(blocks, order=order)

    return module.joined("GPTQ", (outputs, inputs), encoding, read_rows)


def _gptq_zero_points(module: Module, zeros: Entry, bits: int, packing: str) -> Bytes:
    words = whole(zeros).view(np.uint32)
    if packing == "gptq":
        # The first version takes one off each. A zero then borrows from its neighbour, so the sum is of whole words.
        words = words + np.uint32(0x11111111 if bits == 4 else 0x01010101)
    zero_points = fields(words, bits)
    # A symmetric matrix has the middle code throughout. One beside that means noise for text.
    if any((zero_points == 2 ** (bits - 1) + error).all() for error in (-1, 1)):
        raise ModelError(f"{module.prefix}qzeros is off by one, so the config's checkpoint_format, {packing}, is wrong")
    return zero_points


def read_awq(module: Module, scheme: Scheme) -> Joined:
    words, zeros, scales = _tensors(module)
    groups, outputs = scales.shape
    inputs = words.shape[0]
    module.require(8 * words.shape[1] == outputs and zeros.shape == (groups, words.shape[1]))
    group_size = module.group_size(inputs, groups, scheme.group_size)
    encoding = Encoding(number_of(scales), 4, group_size, has_zero_points=True)

    def read_rows(rows: Ints) -> QuantizedBlocks:
        def codes_in(packed: Entry) -> Bytes:
            own_words = whole(packed).T[rows // 8]
            codes: Bytes = (own_words >> (4 * _AWQ_FIELDS[rows % 8, None]).astype(np.int32)).astype(np.uint8) & 15
            return codes

        return in_groups(encoding, codes_in(words), whole(scales).T[rows], codes_in(zeros))

    return module.joined("AWQ", (outputs, inputs), encoding, read_rows)


def _tensors(module: Module) -> tuple[Entry, Entry, Entry]:
    words = module.take("qweight", "I32", dimensions=2)
    zeros = module.take("qzeros", "I32", dimensions=2)
    return words, zeros, module.take("scales", *FLOATS, dimensions=2)
