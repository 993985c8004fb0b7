"""A row's logits are the same bits in decoding, in a prompt, in a tree, in a batch and after a prefix hit."""

import random

import pytest
import torch

from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.families.cases import USUAL, model_of

# The rows that are compared. Three lie before the end of a chunk, and three after it.
ROWS = 6
PRECISIONS = {"plain": {"dtype": "float16"}, "int4": {"quantization": "int4"}, "int8": {"quantization": "int8"}}
# Between them these have experts, windows, sinks, and shared and normed keys and values.
QUICK = [("qwen3", "plain"), ("gpt-oss", "int4"), ("gemma4 small", "int8")]
FAMILIES = ["llama", "qwen2", "qwen3", *USUAL, "gemma4 unified", "mistral, narrow"]
OTHERS = [(case, precision) for case in FAMILIES for precision in ("plain", "int4") if (case, precision) not in QUICK]


class Text:
    """One sequence of a runner, which starts with what the prefix cache has of the rows before the compared ones."""

    def __init__(self, runner, tokens, salt=b""):
        self.runner, self.tokens, self.table = runner, tokens, runner.pool.table(salt)
        self.table.share_prefix(tokens[:-ROWS])
        assert self.table.reserve(len(tokens) + 1)

    def forward(self, tokens, outputs, parents=(), beside=()):
        return self.runner.forward([*beside, self.table.span(tokens, outputs, parents)]).cpu()[-outputs:].clone()

    def commit(self, rows):
        table = self.table
        self.runner.commit([(table, [table.slot(table.length + row) for row in rows])])
        table.publish(self.tokens[: table.length])

    def read(self, left):
        """Goes on until that many tokens are left, and returns the last one's logits."""
        piece = self.tokens[self.table.length : len(self.tokens) - left]
        logits = self.forward(piece, 1)
        self.commit(range(len(piece)))
        return logits


def logits_five_ways(runner, tokens):
    tail, found = tokens[-ROWS:], {}

    text = Text(runner, tokens)
    text.read(ROWS)
    decoded = torch.cat([text.read(left) for left in reversed(range(ROWS))])
    text.table.release()

    text = Text(runner, tokens, b"nothing is cached")
    found["in a prompt"] = text.forward(tokens, ROWS)
    text.table.release()

    text = Text(runner, tokens)
    assert text.table.length > 0
    found["after a prefix hit"] = text.forward(tokens[text.table.length :], ROWS)
    text.table.release()

    text, other = Text(runner, tokens), Text(runner, [3] * 9)
    text.read(ROWS)
    # A sibling comes first, so the path has private slots.
    tree = ([tokens[0], *tail], ROWS, [-1, -1, *range(1, ROWS)])
    found["in a tree"] = text.forward(*tree)
    text.commit([1, 2])
    after_path = text.forward(tail[2:], ROWS - 2, beside=[other.table.span([3, 4, 5], 2, [-1, -1])])
    found["in a batch, after a tree's path"] = torch.cat([decoded[:2], after_path])
    return decoded, found


def assert_equal_bits(backend, folder, length, **precision):
    text = random.Random(0).choices(range(tiny.VOCAB), k=length)
    pages = length // 2
    decoded, found = logits_five_ways(tiny.runner_for(folder, backend, pages, idle=pages, **precision), text)
    assert [way for way, logits in found.items() if not torch.equal(logits, decoded)] == []

    # Equal bits would be no merit in wrong logits. Rounding may give single rows other experts.
    expected = tiny.all_logits(tiny.runner_for(folder, TorchBackend(), pages, **precision), text)[-ROWS:]
    errors = (decoded - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (0.2 if backend.device.type == "cuda" else 0.03)


@pytest.mark.parametrize("case", [*QUICK, *map(slow_if_interpreted, OTHERS)], ids=" ".join)
def test_every_family_past_its_window_and_a_chunks_end(backend, chunk, case, tmp_path):
    family, precision = case
    model = tiny.random_model(family) if family in ("llama", "qwen2", "qwen3") else model_of(family)
    assert_equal_bits(backend, tiny.save(model, tmp_path), chunk + ROWS // 2, **PRECISIONS[precision])


@pytest.mark.parametrize("length", [slow_if_interpreted(256 + ROWS // 2)])
def test_at_the_real_sizes_of_blocks_and_chunks(backend, small, length):
    assert_equal_bits(backend, small, length, dtype="float16")


@pytest.mark.parametrize("chunks", [slow_if_interpreted(16)])
def test_where_the_chunks_grow(backend, small, chunk, chunks):
    assert_equal_bits(backend, small, chunks * chunk + ROWS // 2, dtype="float16")


def test_no_run_of_positions_touches_more_chunks_than_have_room(backend):
    from saguaro.ops.cuda.online_softmax import chunk_count

    lengths = [256] * 8 + [256 << doubling for doubling in range(10) for _ in range(8)]
    ends = torch.tensor(lengths).cumsum(0)
    rng = random.Random(0)
    for _ in range(2000):
        first, positions = (int(2 ** rng.uniform(0, 19.9)) for _ in range(2))
        first_chunk, last_chunk = torch.searchsorted(ends, torch.tensor([first, first + positions]), right=True)
        assert last_chunk - first_chunk < chunk_count(positions)
