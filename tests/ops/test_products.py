"""Each native product against plain torch, on every instruction set that this CPU runs."""

import pytest
import torch

from saguaro.kv.batch import Batch, Span
from saguaro.ops import _native
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.quantize import quantize
from saguaro.ops.reference import TorchBackend
from saguaro.ops.rules import GELU, SIGMOID, SILU, TANH, Activation, Expert, Routing

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())


def on_rows(backend, table, forward):
    """Runs `forward` on the rows of `table`, which an embedding brings in."""
    matrix = backend.matrix(table)
    run = backend.compile(lambda ops: forward(ops, ops.embed(matrix)))
    rows = len(table.codes if isinstance(table, QuantizedBlocks) else table)
    return torch.as_tensor(run(Batch.of([Span(list(range(rows)), 0, list(range(rows)), rows)], 16)).logits)


def product(backend, x, weight, bias=None):
    matrix = backend.matrix(weight, bias)
    return on_rows(backend, x, lambda ops, rows: ops.linear(rows, matrix))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dense_products_at_every_tile_size(isa, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(77, 50).to(dtype), torch.randn(77)
    for rows in [*range(1, 15), 25, 70]:
        x = torch.randn(rows, 50)
        inputs = x.bfloat16().float() if (isa, dtype) == ("avx512bf16", torch.bfloat16) else x
        expected = product(TorchBackend(), inputs, weight, bias)
        torch.testing.assert_close(product(CpuBackend(2, isa=isa), x, weight, bias), expected, atol=2e-5, rtol=1e-5)


def test_quantised_product_is_near_the_exact_one(isa):
    torch.manual_seed(0)
    x, weight = torch.randn(5, 100), torch.randn(40, 100)
    x[3], weight[7] = 0, 0
    error = product(CpuBackend(isa=isa), x, quantize(weight, 8)) - x @ weight.T
    assert error.norm() < 0.012 * (x @ weight.T).norm()


def test_every_float16_is_widened_exactly(isa):
    table = torch.arange(-(2**15), 2**15).short().view(torch.float16).reshape(64, -1)
    widened = on_rows(CpuBackend(isa=isa), table, lambda ops, rows: rows)
    torch.testing.assert_close(widened, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rule", [SILU, GELU, SIGMOID, TANH, Activation("silu", 1.702, 7, 1)])
def test_gate_and_norm_over_a_wide_range(isa, rule):
    x = torch.stack([torch.linspace(-200, 200, 74), torch.linspace(-3, 3, 74), torch.zeros(74)])

    def both(backend):
        weight = backend.vector(torch.linspace(1, 2, 37))
        return on_rows(backend, x, lambda ops, rows: ops.norm(ops.gate(rows, rule), weight, 1e-5))

    torch.testing.assert_close(both(CpuBackend(isa=isa)), both(TorchBackend()), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("routing", [Routing(3), Routing(1, renormalizes=False), Routing(2, is_sigmoid=True, scale=2)])
def test_experts_of_mixed_formats(isa, routing):
    torch.manual_seed(0)
    x, router = torch.randn(90, 64), torch.randn(5, 64)
    x[7] = torch.nan
    weights = [
        (quantize(torch.randn(40, 64), 4), torch.randn(40, 64).half(), quantize(torch.randn(64, 40), 8)) for _ in router
    ]

    def mixed(backend, rows):
        experts = [
            Expert((backend.matrix(gate), backend.matrix(up)), backend.matrix(down)) for gate, up, down in weights
        ]
        scores = backend.matrix(router)
        return on_rows(backend, rows, lambda ops, x: ops.experts(x, ops.linear(x, scores), experts, routing, SILU))

    actual, expected = mixed(CpuBackend(2, isa=isa), x), mixed(TorchBackend(), x)
    assert actual.isnan().any(1).nonzero().tolist() == [[7]]
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num().max() < 0.03
    assert torch.equal(mixed(CpuBackend(1, isa=isa), x[50:53]), actual[50:53])
