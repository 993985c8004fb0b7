"""Drafting by copying, alone and beside a model, and the draft's shortlist."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saguaro import LLM, SamplingParams
from saguaro.drafters import shortlist
from saguaro.drafters.ngram.lookup import Lookup
from saguaro.drafters.ngram.replies import Replies
from saguaro.drafters.ngram.speculator import NgramSpeculator
from saguaro.kv.batch import SHORTLIST_RUN, Batch, Span
from saguaro.ops._native import TextIndex
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.messages import DraftRequest, Open
from tests import tiny

FREE = TreeConfig.tree(32, 32, fixed_depth=False, fixed_size=False)
# Four rows are free, and each further one costs a fifth of a pass.
ON_A_CPU = DraftParams(verify_s={1: 0.05, 4: 0.05, 64: 0.65})


@given(st.lists(st.integers(0, 2), max_size=20), st.lists(st.integers(0, 2), max_size=15), st.integers(0, 20))
def test_the_index_gives_each_tokens_longest_match(text, context, cut):
    index, expected = TextIndex(), {}
    index.extend(text[:cut])
    index.extend(text[cut:])
    for end, token in enumerate(text):
        for size in range(1, min(end, len(context)) + 1):
            if text[end - size : end] == context[-size:]:
                expected[token] = max(size, expected.get(token, 0))
    found = index.continuations(context)
    assert dict(found) == expected
    assert [length for _, length in found] == sorted(expected.values(), reverse=True)


def test_a_long_match_is_found_behind_many_short_ones():
    index, passage = TextIndex(), list(range(100, 140))
    index.extend([*passage, 7, *[*passage[-5:], 8] * 1000])
    assert index.continuations(passage)[0] == (7, TextIndex.LONGEST)


def decode(speculator, number, prompt, reply, salt=b""):
    """Plays the target, and returns the tokens and the drafted rows of a round."""
    speculator.open(Open(number, prompt, [], ResolvedSamplingParams(), FREE, salt))
    verified, done, rounds, rows = reply[:1], 1, 0, 0
    while done < len(reply):
        [proposal] = speculator.propose([DraftRequest(number, verified, 32, 32)], ON_A_CPU, 1)
        verified = reply[done : done + len(proposal.path_of(reply[done:])) + 1]
        done, rounds, rows = done + len(verified), rounds + 1, rows + len(proposal.tokens)
    speculator.close(number)
    return (len(reply) - 1) / rounds, rows / rounds


def test_an_edit_is_drafted_as_boldly_after_chats_as_before():
    words, speculator = random.Random(0), NgramSpeculator(Replies(0))
    code = words.choices(range(500), k=400)
    edited = [*code[:150], 900, 901, *code[155:]]
    first, _ = decode(speculator, 0, code, edited)
    for number in range(1, 5):
        tokens, rows = decode(speculator, number, words.choices(range(500), k=50), words.choices(range(500), k=300))
        assert tokens < 1.1 and rows < 0.5
    assert decode(speculator, 5, code, edited)[0] == first > 7


def test_several_continuations_make_a_tree():
    tree = Lookup([1, 2, 3, 9, 1, 2, 4, 9, 1, 2], b"", Replies(0)).tree(8, 2, 4, 0.01)
    assert [token for token, parent in zip(tree.tokens, tree.parents, strict=True) if parent < 0] == [4, 3]
    assert tree.path_probs == sorted(tree.path_probs, reverse=True)


def test_earlier_replies_serve_only_their_own_salt():
    reply, speculator = list(range(10, 200)), NgramSpeculator(Replies())
    speeds = [decode(speculator, number, [1], reply, salt)[0] for number, salt in enumerate([b"a", b"b", b"a"])]
    assert speeds[0] == speeds[1] == 1
    assert speeds[2] > 7


def test_replies_stay_within_their_bound_and_the_newest_stay():
    replies = Replies(1000)
    for salts in ([b"one"] * 50, [bytes([number]) for number in range(50)]):
        for number, salt in enumerate(salts):
            replies.add(salt, list(range(100 * number, 100 * number + 90)))
            assert sum(len(replies.index(own) or ()) for own in {b"one", *salts}) <= 1000
            assert replies.index(salt).continuations([100 * number]) == [(100 * number + 1, 1)]


@pytest.mark.parametrize(
    ("options", "request_options", "is_copied"),
    [({}, {}, True), ({"enable_prefix_caching": False}, {}, False), ({}, {"cache_prompt": False}, False)],
)
def test_with_no_draft_a_model_copies_and_keeps_its_text(target, plain, options, request_options, is_copied):
    params = SamplingParams(seed=2, max_tokens=60, ignore_eos=True, **request_options)
    with LLM(target, **options) as llm:
        results = [llm.generate([[1, 2, 3]], params)[0] for _ in range(2)]
    assert tiny.ids(results) == 2 * tiny.ids(plain.generate([[1, 2, 3]], params))
    assert (results[1].stats.tokens_per_round > 2) == is_copied


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_copying_stands_in_for_a_draft_that_knows_nothing(target, plain, mode, tmp_path):
    params = SamplingParams(seed=2, max_tokens=150, ignore_eos=True)
    with LLM(target, tiny.save(tiny.random_model(seed=5), tmp_path), mode=mode) as llm:
        results = [llm.generate([[1, 2, 3]], params)[0] for _ in range(2)]
    assert tiny.ids(results) == 2 * tiny.ids(plain.generate([[1, 2, 3]], params))
    assert results[1].stats.tokens_per_round > 1.5 * results[0].stats.tokens_per_round


@pytest.mark.parametrize("vocab", [300, 4500])
def test_a_shortlist_gives_its_logits_exactly_and_no_others(vocab, tmp_path):
    runner = tiny.runner_for(tiny.save(tiny.random_model(vocab_size=vocab), tmp_path), quantization="int8")
    batch = Batch.of([Span([1, 2, 3], 0, [0], 3)], 16)
    runs = np.arange(-(-vocab // SHORTLIST_RUN))
    wanted = (runs % 3 == 0) | ((runs >= 64) & (runs < 128))
    expected = np.where(wanted.repeat(SHORTLIST_RUN)[:vocab], runner.run(batch), -np.inf)
    np.testing.assert_array_equal(runner.run(batch._replace(shortlist=wanted)), expected)


def test_a_shortlist_has_the_context_and_gives_way_to_another_script():
    own, text = shortlist.Shortlist(150_000), [5, 140_000]
    assert own.follow(text)[[0, 100_000 // SHORTLIST_RUN, 140_000 // SHORTLIST_RUN]].tolist() == [True, False, True]
    assert own.follow([*text, *range(100_000, 110_000, 1000)]) is None
