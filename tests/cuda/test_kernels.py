"""Each Triton kernel against its torch twin: under the interpreter, or on SAGUARO_TEST_DEVICE=cuda:0."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from saguaro.kv.batch import Batch, Span
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops import noise
from saguaro.ops.backend import Filter
from saguaro.ops.quantize import quantize
from saguaro.ops.reference import TorchBackend
from saguaro.ops.rules import SILU, Attending, DeltaRule, Expert, KvShape, Routing, StateShape
from tests import tiny
from tests.ops.test_encodings import stored

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The interpreter's bfloat16 product is wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * torch.cuda.is_available()]


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def both(backend, build, batches, dtype):
    """`build` makes a pass for a back end. Compares the two on each batch in turn."""
    runs = [one.compile(build(one)) for one in (backend, TorchBackend())]
    for spans in batches:
        batch = spans if isinstance(spans, Batch) else Batch.of(spans, 4)
        ours, theirs = (run(batch).logits[: len(batch.outputs)].cpu() for run in runs)
        scale = float(theirs.abs().max()) if len(theirs) else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE[dtype] * scale)


def rows(count):
    return [[Span(list(range(count)), 0, list(range(64)), count)]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_norm_and_gate(backend, dtype):
    def build(on):
        tables = [on.matrix(randn(5 + index, 2100, dtype=dtype)) for index in range(2)]
        weight = on.vector(randn(2100))

        def forward(ops):
            total = ops.add(*map(ops.embed, tables))
            normed = ops.norm(ops.norm(total, weight, 0.1), weight, 1e-6)
            return ops.gate(ops.norm(ops.add(total, normed), weight, 1e-6), SILU)

        return forward

    both(backend, build, rows(3), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "count"), [("Q8_0", 3), ("Q2_K", 17), ("Q4_1", 1), ("Q4_0", 2), ("IQ4_XS", 2)])
def test_the_weight_only_product(backend, dtype, name, count):
    weight = stored(name)[0].columns(np.arange(256))
    small = np.random.default_rng(0).normal(0, 0.01 / (1 + weight.factors.max(initial=0)), weight.scales.shape)
    weight, offset = replace(weight, inputs=150, scales=small.astype(np.float16)), weight.encoding.has_offset

    def build(on):
        table, matrix = on.matrix(randn(20, 150, dtype=dtype)), on.matrix(weight, randn(37) if offset else None)
        ones = on.vector(torch.ones(150))
        return lambda ops: ops.linear(ops.norm(ops.embed(table), ones, 1e-6), matrix)

    both(backend, build, rows(count), dtype)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_over_several_slabs(backend, bits):
    weight, bias = quantize(randn(40, 700) / 20, bits), randn(40)

    def build(on):
        table, matrix, ones = on.matrix(randn(3, 700)), on.matrix(weight, bias), on.vector(torch.ones(700))
        return lambda ops: ops.linear(ops.norm(ops.embed(table), ones, 1e-6), matrix)

    both(backend, build, rows(3), torch.float32)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_embedding_that_holds_some_of_the_tokens(backend, bits):
    def build(on):
        table = on.matrix(quantize(randn(3, 50), bits))
        return lambda ops: ops.embed(table, 2)

    both(backend, build, rows(7), torch.float32)


PAGES, OTHER, THIRD = list(range(70, 30, -1)), [3, 9, 1], list(range(75, 107))
ROUNDS = [
    # Two short prompts. One then gets so many more rows that its chunks are not split among programs.
    [Span(list(range(9)), 0, OTHER, 2), Span([i % 50 for i in range(10)], 0, PAGES, 0)],
    [Span([7], 9, OTHER, 1), Span([i % 47 for i in range(130)], 10, PAGES, 3)],
    # Verification beside decoding, padded from 5 rows to 8.
    [Span([1, 2, 3, 4], 140, PAGES, 4), Span([8], 10, OTHER, 1)],
    # More branches than a tile holds, at different forks. Then two of them go on, one past a block of slots.
    tiny.branches(PAGES, [(i, 135 + i, [i + 48]) for i in range(9)], 4),
    tiny.branches(PAGES, [(5, 135, [48, 60]), *((i, 136, [49, *range(64, 65 + i)]) for i in range(17))], 4),
    # A tree beside such a prompt.
    [Span([1, 2, 3, 4, 5, 6], 144, PAGES, 6, [-1, -1, 0, 1, 3]), Span([i % 43 for i in range(128)], 0, THIRD, 1)],
    [Span([2], 11, OTHER, 0)],
]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim"),
    [(dtype, *shape) for dtype, shape in zip(DTYPES, [(3, 1, 12), (2, 2, 32), (8, 1, 128)], strict=False)],
)
def test_rope_kv_write_and_attention_with_branches(backend, dtype, heads, kv_heads, dim):
    def build(on):
        table = on.matrix(randn(50, (heads + 2 * kv_heads) * dim, dtype=dtype))
        cache = on.kv_cache(KvShape(kv_heads, dim), 428, "float32" if dtype == torch.float32 else "float16")
        cache.fill_(math.nan)  # what no row has written must never be read
        frequencies = on.vector(0.9 ** torch.arange(dim // 2))
        rule = Attending(heads, 0.8 * dim**-0.5, eps=1e-6)
        if heads == 3:
            rule = rule._replace(query_norm=on.vector(randn(dim)), key_norm=on.vector(randn(1, dim)[0]))
        return lambda ops: ops.outputs(ops.attention(ops.embed(table), ops.rotary(frequencies, 1.1), cache, rule))

    both(backend, build, ROUNDS, dtype)


def test_padding_rows_write_nothing_and_a_replay_sees_only_the_buffer(backend, monkeypatch):
    from saguaro.ops.cuda import graphs

    table, frequencies = backend.matrix(randn(9, 48)), backend.vector(torch.ones(8))
    cache, seen = backend.kv_cache(KvShape(1, 16), 48, "float32").zero_(), []

    def forward(ops):
        seen.append((len(ops._inputs.rows), ops._inputs.rows.data_ptr()))
        return ops.attention(ops.embed(table), ops.rotary(frequencies, 1), cache, Attending(1, 0.25))

    run = backend.compile(forward)
    seen.clear()
    batches = [Batch.of([Span([1] * count, 0, [2], count)], PAGE_SIZE) for count in (5, 3)]
    results = [run(batch).logits.clone() for batch in batches]
    assert cache[0, :, 0, 0].nonzero().flatten().tolist() == [32, 33, 34, 35, 36]
    if backend.device.type == "cpu":  # a real graph never calls the pass again
        assert [size for size, _ in seen] == [8, 4]
        assert len({address for _, address in seen}) == 1
    monkeypatch.setattr(graphs, "TABLE_ENTRIES", 0)  # too small a buffer means a pass outside the graphs
    assert torch.equal(run(batches[1]).logits, results[1])
    assert seen[-1][0] == 3


def test_the_draw_has_the_noise_of_the_cpu(backend):
    logits = 3 * randn(5, 2600)
    logits[1, :1500], logits[2, [2400, 7, 1030]], logits[4] = math.nan, 30, math.nan
    floors = (-math.inf, 0.0, -math.inf, float(logits[3, :2500].topk(3).values[-1]), -math.inf)
    rules = tiny.draws(zip((1, 0.7, 0, 2, 1), floors, [noise.derive(3, row) for row in range(5)], strict=True))
    ours, theirs = (
        backend.draw(logits.to(backend.device)[:, :2500], rules, 6),
        TorchBackend().draw(logits[:, :2500], rules, 6),
    )
    assert (rules.keys >= 2**63).any()
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    np.testing.assert_allclose(ours.scores, theirs.scores, rtol=1e-7)


def test_filters_and_normalizers(backend):
    filters = [Filter(t, k, p, m) for t in (0.3, 1.7) for k in (-1, 7, 5000) for p in (1, 0.5) for m in (0, 0.05)]
    logits = (3 * randn(len(filters) + 1, 2333)).round(decimals=1)
    logits[::2] -= 20
    logits[:, 5], logits[:, 6] = math.nan, -math.inf
    logits[-1], filters = math.nan, [*filters, Filter(1, 2, 0.5, 0.1)]
    floors = backend.cutoffs(logits.to(backend.device), filters).tolist()
    kept = [logits >= torch.tensor(one)[:, None] for one in (floors, TorchBackend().cutoffs(logits, filters))]
    assert torch.equal(*kept)
    rules = [(rule.temperature, floor) for rule, floor in zip(filters, floors, strict=True)]
    assert backend.normalizers(logits.to(backend.device), rules) == pytest.approx(
        TorchBackend().normalizers(logits, rules)
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("bits", [0, 4])
def test_experts_of_which_some_get_several_tiles_and_some_none(backend, dtype, bits):
    def build(on):
        def matrix(*shape, seed):
            weight = (randn(*shape, seed + 1)[..., 0] / 6).to(dtype)
            return on.matrix(quantize(weight, bits) if bits else weight, randn(shape[0], seed + 1)[:, 0])

        experts = [
            Expert((matrix(20, 40, seed=i), matrix(20, 40, seed=i + 9)), matrix(40, 20, seed=i)) for i in range(5)
        ]
        table, router = on.matrix(randn(19, 40, dtype=dtype)), on.matrix(randn(19, 5))
        routing = Routing(2, selection_bias=on.vector([0.0, -9.0, 9.0, 0.0, 0.0]))

        def forward(ops):
            logits = ops.embed(router)
            return ops.experts(ops.embed(table), logits, experts, routing, SILU)

        return forward

    both(backend, build, rows(19), dtype)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_the_delta_net_with_trees_saved_states_and_folds(backend, is_tiled):
    shape = StateShape(2 * 2 * 6 + 4 * 5, 3, 4, 6, 5)
    found = []
    for on in (backend, TorchBackend()):
        table, memory = on.matrix(randn(30, shape.channels + 4 * 7)), on.state_cache(shape, 3, 32)
        vectors = (randn(3 * shape.channels), -randn(4).abs(), randn(4), randn(5))
        rule = DeltaRule(*map(on.vector, vectors), 1e-6, 2, is_tiled)
        run = on.compile(lambda ops, own=(table, memory, rule): ops.delta_net(ops.embed(own[0]), *own[1:]))

        def step(*spans, run=run):
            batch = Batch.of(spans, 4)
            return run(batch._replace(recent=batch)).logits[: len(batch.rows)].cpu().clone()

        tree = Span([6, 7, 8, 9, 10], 3, [0, 1], 5, [-1, -1, 1, 2])
        found.append([step(Span([1, 2, 3], 0, [0, 1], 3, saves={1: 2}), Span([4, 5], 0, [4], 2, state=1)), step(tree)])
        on.fold([memory], 0, 4, [5, 6, 7])
        found[-1].append(step(Span([11], 7, [0, 1], 1), Span([12], 2, [5], 1, state=2), Span([13], 2, [4], 1, state=1)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
