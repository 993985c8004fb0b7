"""Only pages that are written and verified are shared, and a shared page is never handed out again."""

import pytest

from saguaro import SamplingParams
from saguaro.kv.pages import PagePool, PageTable
from tests import tiny
from tests.rig import Rig, solo


@pytest.mark.parametrize("tokens", range(1, 9))
def test_a_second_turn_after_an_answer_that_ends_anywhere_in_a_page(tokens):
    rig, params = Rig(), SamplingParams(seed=1, max_tokens=12)
    [answer] = tiny.ids(rig.generate([[1, 2, 3]], SamplingParams(seed=0, max_tokens=tokens)))
    [result] = rig.generate([prompt := [1, 2, 3, *answer, 4]], params)
    assert result.num_cached_tokens == (2 + tokens) // 4 * 4
    assert result.outputs[0].token_ids == solo(prompt, params)


def test_a_page_that_was_found_is_no_longer_idle():
    pool, tokens = PagePool(2, 4, idle_limit=0), [1, 2, 3, 4, 5]
    first, second = PageTable(pool), PageTable(pool)
    first.reserve(4)
    first.length = 4
    first.publish(tokens)
    first.release()
    assert second.share_prefix(tokens) == 4
    assert pool.allocate() not in second.pages
