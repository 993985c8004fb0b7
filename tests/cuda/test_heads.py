"""Hidden states into and out of the CUDA back end, through its fixed buffers and outside them."""

import pytest

from saguaro import SamplingParams
from tests.cuda.marks import slow_if_interpreted
from tests.heads.oracles import HEADS
from tests.heads.test_logits import TOLERANCE, errors, spied


@pytest.mark.parametrize("kind", ["mtp", *map(slow_if_interpreted, ["assistant, clustered", "eagle3", "dflash 2"])])
def test_a_heads_logits(backend, device, kind, tmp_path):
    make, options = HEADS[kind]
    oracle, params = make(tmp_path, **options), SamplingParams(temperature=0, max_tokens=7)
    _, seen = spied(oracle, [[[5, 6, 7]]], params, lookahead=2, backend="triton", device=device)
    assert len(seen) >= 3
    assert errors(oracle, seen)[:, 0].max() < TOLERANCE
