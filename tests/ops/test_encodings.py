"""Every quantised type against the gguf package, on every instruction set that this CPU runs."""

import functools
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from saguaro.checkpoints.number_types import TYPES
from saguaro.ops import _native
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_layout import pack
from tests.ops.test_products import on_rows, product

QUANTIZED = {kind.name: kind for kind in TYPES.values() if kind.unpack}
each_type = pytest.mark.parametrize("name", QUANTIZED)
each_isa = pytest.mark.parametrize("isa", _native.instruction_sets())
OUTPUTS, INPUTS = 37, 512


@functools.cache
def stored(name):
    """Any bytes are a block, if its scales are finite. Returns our blocks, and the package's values."""
    kind, rng = QUANTIZED[name], np.random.default_rng(0)
    raw = rng.integers(256, size=(4 * OUTPUTS * INPUTS // kind.weights, kind.size), dtype=np.uint8)
    raw[0] = 0
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(raw, Kind[name])).all(1)
    raw = raw[is_finite][: OUTPUTS * INPUTS // kind.weights].reshape(OUTPUTS, -1)
    return kind.blocks(raw), torch.from_numpy(gguf.dequantize(raw, Kind[name]))


def extreme(weight):
    """The first two outputs get the highest and the lowest value throughout, and all scales are moderate."""
    encoding = weight.encoding
    order = np.argsort(encoding.levels or range(2**encoding.bits))
    codes, factors = weight.codes.copy(), weight.factors.copy()
    codes[0], codes[1], factors[:2] = order[-1], order[0], 2**encoding.factor_bits - 1
    moderate = np.random.default_rng(0).integers(120, 127 if encoding.number == "float8" else 130, weight.scales.shape)
    return replace(weight, codes=codes, factors=factors, scales=moderate.astype(weight.scales.dtype))


def assert_products_are_right(isa, weight):
    torch.manual_seed(0)
    # Whole numbers with 127 in every block, which rounding to int8 leaves alone. So it does with those of row 2,
    # whose blocks are up to eight times smaller.
    x = torch.randint(-127, 128, (35, weight.inputs)).float()
    x[:, ::16], x[0], x[1] = 127, 127, -127
    x[2] /= 2.0 ** (torch.arange(weight.inputs) // 32 % 4)
    exact, actual = torch.from_numpy(weight.dequantize()).double(), product(CpuBackend(2, isa=isa), x, weight)
    assert ((actual - x.double() @ exact.T).abs() <= 1e-6 * (x.double().abs() @ exact.abs().T)).all()
    for rows in range(1, 11):
        assert torch.equal(product(CpuBackend(isa=isa), x[:rows], weight), actual[:rows])


def test_every_type_that_the_gguf_package_decodes_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} <= {kind.name for kind in TYPES.values()}
    for number, kind in TYPES.items():
        assert (kind.name, kind.weights, kind.size) == (Kind(number).name, *gguf.GGML_QUANT_SIZES[Kind(number)])


@each_type
def test_memory_is_near_the_size_in_the_file(name):
    kind = QUANTIZED[name]
    panels = pack(stored(name)[0], None).panels
    assert 8 * panels.shape[1] / _native.LANES / INPUTS == kind.encoding.bits_per_weight
    growth = kind.encoding.bits_per_weight / (8 * kind.size / kind.weights)
    if name.startswith("Q") or name in ("IQ4_NL", "MXFP4"):
        assert growth == 1
    else:
        assert (growth <= 1.25) == (name in ("IQ4_XS", "IQ3_S", "TQ2_0", "NVFP4"))


@each_isa
@each_type
def test_the_kernels_hold_the_packages_values(name, isa):
    weight, expected = stored(name)
    assert torch.equal(torch.from_numpy(weight.dequantize()), expected)
    assert torch.equal(on_rows(CpuBackend(isa=isa), weight, lambda ops, rows: rows), expected)


@each_isa
@each_type
def test_products_at_the_extremes_and_at_any_number_of_rows(name, isa):
    assert_products_are_right(isa, extreme(stored(name)[0]))


@each_isa
@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_a_cut_through_a_super_block_keeps_the_values(name, isa):
    weight = extreme(stored(name)[0])
    cut = weight.columns(np.arange(96, 416))
    assert np.array_equal(cut.dequantize(), weight.dequantize()[:, 96:416])
    assert_products_are_right(isa, cut)


@each_isa
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
def test_odd_inputs_reach_their_own_rows_alone(name, isa):
    x = torch.ones(5, INPUTS)
    x[1, 300], x[2, 40], x[3], x[4] = torch.nan, torch.inf, 0, 1e-42
    out = product(CpuBackend(isa=isa), x, extreme(stored(name)[0]))
    assert out.isnan().all(1).tolist() == [False, True, True, False, False]
    assert not out[3:].any()


@each_isa
def test_an_outlier_costs_its_neighbouring_blocks_little(isa):
    torch.manual_seed(0)
    weight, x = extreme(stored("Q6_K")[0]), torch.randn(4, INPUTS)
    x[:, ::256] = 30
    exact = torch.from_numpy(weight.dequantize())[2:]
    step = 30 / 127
    with_one_scale = ((x / step).round() * step - x) @ exact.T
    assert (product(CpuBackend(isa=isa), x, weight)[:, 2:] - x @ exact.T).norm() < 0.4 * with_one_scale.norm()
