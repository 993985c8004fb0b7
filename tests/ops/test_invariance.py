"""A row's logits are the same bits however the row is batched, chunked, paged or threaded."""

import itertools
import random

import numpy as np
import pytest
import torch

from saguaro.kv.batch import PAGES_AT, POSITION, SHARED, SLOT, Batch, Span
from saguaro.kv.changes import Changes
from saguaro.kv.pages import PageTable
from saguaro.ops import _native
from saguaro.ops.backend import Draws, Penalties
from saguaro.ops.blocks import Encoding
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_layout import pack
from saguaro.ops.reference import TorchBackend
from saguaro.ops.top_k import top_k_by_group
from tests import tiny

PRECISIONS = [
    {},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"quantization": "int8"},
    {"quantization": "int4", "kv_cache_dtype": "int8"},
]
TOKENS = random.Random(0).choices(range(tiny.VOCAB), k=90)


@pytest.fixture(scope="module", params=[("llama", 12), ("qwen3", 80)])
def folder(request, tmp_path_factory):
    family, head_dim = request.param
    return tiny.save(tiny.random_model(family, head_dim=head_dim), tmp_path_factory.mktemp(family))


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_chunks_neighbours_pages_and_threads(folder, isa, precision):
    expected = tiny.all_logits(tiny.runner_for(folder, CpuBackend(1, isa=isa), **precision), TOKENS)
    rng = random.Random(1)
    for threads, page_size in [(1, 16), (2, 4), (3, 32), (5, 7)]:
        runner = tiny.runner_for(folder, CpuBackend(threads, isa=isa), 100, page_size, **precision)
        pages = rng.sample(range(100), 100)
        cuts = sorted({0, 1, 2, len(TOKENS), *rng.sample(range(len(TOKENS)), 6)})
        for start, end in itertools.pairwise(cuts):
            other = Span(rng.choices(range(200), k=rng.randint(1, 20)), 0, pages[50:], 1)
            logits = tiny.forward(runner, [other, Span(TOKENS[start:end], start, pages[:50], end - start)])
            assert torch.equal(logits[1:], expected[start:end])


@pytest.mark.parametrize("isa", [*_native.instruction_sets(), "torch"])
def test_a_branch_equals_the_same_tokens_in_a_line(folder, isa):
    backend, tolerance = (TorchBackend(), 1e-4) if isa == "torch" else (CpuBackend(2, isa=isa), 0)
    runner, alone = tiny.runner_for(folder, backend), tiny.runner_for(folder, backend)
    pages, rng = [3, 0, 2], random.Random(2)
    tiny.forward(runner, [Span(TOKENS[:36], 0, pages, 0)])
    free = [*rng.sample(range(64, 120), 20), *range(125, 145)]  # scattered, then running across a page
    branches = [(fork, [], []) for fork in (30, 32, 32, 33, 36)]
    for count in (2, 1, 1, 3):
        rows = []
        for (fork, tail, slots), _ in itertools.product(branches, range(count)):
            tail.append(rng.randrange(200))
            slots.append(free.pop())
            rows.append((tail[-1], fork, list(slots)))
        logits = torch.as_tensor(runner.run(tiny.branches(pages, rows)))[count - 1 :: count]
        for row, (fork, tail, _) in zip(logits, branches, strict=True):
            expected = tiny.all_logits(alone, TOKENS[:fork] + tail)[-1]
            torch.testing.assert_close(row, expected, atol=tolerance, rtol=0)

    fork, tail, slots = branches[0]
    runner.apply(Changes(moves=[(slot, pages[p // 16] * 16 + p % 16) for p, slot in enumerate(slots, fork)]))
    [kept] = tiny.forward(runner, [Span([5], fork + len(tail), pages, 1)])
    torch.testing.assert_close(kept, tiny.all_logits(alone, [*TOKENS[:fork], *tail, 5])[-1], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("seed", "kv"), [(0, "auto"), (1, "auto"), (2, "int8")])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_a_tree_equals_each_of_its_paths_and_commits_any(folder, isa, seed, kv):
    rng, backend = random.Random(seed), CpuBackend(2, isa=isa)
    runner, alone = (tiny.runner_for(folder, backend, kv_cache_dtype=kv) for _ in range(2))
    table, parents, paths = PageTable(runner.pool), [rng.randint(-1, node - 1) for node in range(20)], []
    tokens = rng.choices(range(200), k=len(parents))
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    table.reserve(64)
    logits = tiny.forward(runner, [Span(TOKENS[:27] + tokens, 0, table.pages, len(tokens), parents)])
    lines = [TOKENS[:27] + [tokens[node] for node in path] for path in paths]
    assert torch.equal(logits, torch.stack([tiny.all_logits(alone, line)[-1] for line in lines]))

    runner.commit([(table, [table.slot(index) for index in (*range(27), *(27 + node for node in paths[-1]))])])
    [kept] = tiny.forward(runner, [Span([5], table.length, table.pages, 1)])
    assert torch.equal(kept, tiny.all_logits(alone, [*lines[-1], 5])[-1])


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_half_precision_cache_matches_the_definition(folder, isa):
    dtype = "float16" if isa == "avx512bf16" else "bfloat16"  # which would round the products' inputs too
    native, plain = (tiny.runner_for(folder, b, dtype=dtype) for b in (CpuBackend(isa=isa), TorchBackend()))
    torch.testing.assert_close(tiny.all_logits(native, TOKENS), tiny.all_logits(plain, TOKENS), atol=5e-3, rtol=0)


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_an_int8_cache_stays_near(folder, isa):
    runners = (tiny.runner_for(folder, CpuBackend(isa=isa), kv_cache_dtype=kv) for kv in ("auto", "int8"))
    exact, rounded = (tiny.all_logits(runner, TOKENS) for runner in runners)
    assert 0 < (rounded - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("column", "value"), [(SLOT, 1024), (SLOT, -1), (POSITION, 40), (SHARED, 17), (PAGES_AT, 1)])
def test_a_batch_that_points_outside_the_cache_is_refused(folder, column, value):
    runner, batch = tiny.runner_for(folder), Batch.of([Span([1], 0, [0], 1)], 16)
    batch.rows[0, column] = value
    with pytest.raises(IndexError, match="does not exist"):
        runner.run(batch)
    with pytest.raises(IndexError, match="does not exist"):
        runner.forward([Span([1], 16, [64, 0], 1)])
    with pytest.raises(IndexError, match="does not exist"):
        runner.apply(Changes(moves=[(0, 1024)]))


def test_other_indices_and_sizes_are_checked():
    backend, logits, ints = CpuBackend(), np.zeros((1, 8), np.float32), np.array
    history = (np.zeros((1, 2), np.int32), np.zeros((1, 2), np.float32), np.ones((1, 3), np.float32))
    for index in (-1, 1):
        with pytest.raises(IndexError, match="does not exist"):
            top_k_by_group(np.ones(1), ints([index]), ints([1]))
        with pytest.raises(IndexError, match="does not exist"):
            backend.penalize(logits, Penalties(ints([index]), ints([[0]]), *history))
    with pytest.raises(ValueError, match="differ in size"):
        backend.draw(logits, Draws.greedy(1)._replace(floors=np.zeros(0)), 1)
    packed = pack(torch.ones(20, 64), torch.ones(20))
    for change in ({"outputs": 33}, {"inputs": 65}, {"bias": packed.bias[:20]}, {"encoding": Encoding(bits=4)}):
        with pytest.raises(ValueError, match="matrix's size"):
            packed._replace(**change).native()
    with pytest.raises(ValueError, match="no kernel"):
        packed._replace(encoding=Encoding(bits=7)).native()
