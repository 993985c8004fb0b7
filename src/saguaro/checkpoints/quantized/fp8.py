"""FP8 weights, with scales by tensor, channel or block."""

from saguaro.arrays import Ints
from saguaro.checkpoints.quantized.module import FLOATS, Joined, Module, floats, in_groups, rows_of
from saguaro.checkpoints.quantized.scales import ScaleGrid
from saguaro.checkpoints.quantized.scheme import Scheme
from saguaro.ops.blocks import Encoding, QuantizedBlocks


def read_fp8(module: Module, scheme: Scheme) -> Joined:
    """The module's prefix is the whole name of the codes."""
    codes = module.take("", "F8_E4M3")
    module.require(len(codes.shape) >= 2)
    # Despite its name, the first is multiplied by too.
    scales = module.take("_scale_inv" if module.has("_scale_inv") else "_scale", *FLOATS, "U8", "F8_E8M0")
    grid = ScaleGrid.of(module, scales, codes.shape, scheme.group_size)
    encoding = Encoding("float32", bits=8, block=grid.group_size, is_float=True)

    def read_rows(rows: Ints) -> QuantizedBlocks:
        return in_groups(encoding, rows_of(codes, rows), grid.pick(floats(scales), rows), None)

    return module.joined("FP8", codes.shape, encoding, read_rows)
