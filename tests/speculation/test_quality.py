"""How well the algorithm drafts. The text is right however poor the drafts are, so no test of it would notice."""

import itertools
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pytest

from saguaro import SamplingParams
from saguaro.drafters.model import ModelDrafter
from saguaro.kv.pages import PagePool
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import DraftRequest, Open
from saguaro.speculation.proposer import Proposer
from tests import tiny
from tests.rig import Rig, TableRunner, logits_after

VOCAB, BLUR, K = 12, 0.7, 3
PROMPTS = [[first, 1] for first in range(8)]


class Figures(NamedTuple):
    texts: list[list[int]]
    rounds: list[int]  # by prompt
    tokens_per_round: float
    hit_rate: float | None


@cache
def figures(temperature=0.0, blur=BLUR, **options):
    rig = Rig(VOCAB, blur, **{"lookahead": K} | options)
    results = rig.generate(PROMPTS, SamplingParams(seed=1, temperature=temperature, max_tokens=81))
    outcomes = [one for round in rig.rounds for one in round.sequences]
    hits = [one.hit for one in outcomes if one.hit is not None]
    rounds = [result.stats.rounds for result in results]
    return Figures(
        tiny.ids(results), rounds, fmean(one.accepted + 1 for one in outcomes), fmean(hits) if hits else None
    )


def greedy_rounds(prompt, output):
    """Those of a chain of K, found from the two models alone. The first token needs no round."""
    is_right = [
        logits_after(bytes(prompt + output[:at]), VOCAB, BLUR).argmax() == output[at] for at in range(len(output))
    ]
    at, rounds = 1, 0
    while at < len(output):
        at += 1 + len(list(itertools.takewhile(bool, is_right[at : at + K])))
        rounds += 1
    return rounds


@pytest.mark.parametrize("in_turns", [True, False], ids=["sd", "ssd"])
def test_every_right_token_of_the_draft_is_accepted(in_turns):
    found = figures(in_turns=in_turns)
    assert found.rounds == list(map(greedy_rounds, PROMPTS, found.texts))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("in_turns", [True, False], ids=["sd", "ssd"])
def test_a_draft_that_is_the_target_is_never_rejected(in_turns, temperature):
    assert figures(temperature, blur=0.0, in_turns=in_turns).tokens_per_round == K + 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_perfect_draft_needs_one_cached_outcome_and_any_draft_needs_at_most_all(temperature):
    assert figures(temperature, blur=0.0, budget=K + 1, planner="uniform").hit_rate == 1
    assert figures(temperature, budget=(K + 1) * VOCAB).hit_rate == 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_hits_grow_with_the_budget_and_are_most_by_probability(temperature):
    by_budget = [figures(temperature, budget=budget).hit_rate for budget in (2, 4, 12)]
    assert by_budget[0] + 0.1 < by_budget[1] < by_budget[2] - 0.1 and by_budget[2] > 0.9
    for planner in ("uniform", "geometric"):
        assert figures(temperature, budget=4, planner=planner).hit_rate < by_budget[1] - 0.03


def test_a_larger_tree_yields_more_tokens_and_leaves_harder_outcomes():
    chain, small, large = figures(), figures(nodes=6), figures(nodes=15)
    assert 1.1 * chain.tokens_per_round < small.tokens_per_round < large.tokens_per_round / 1.1
    assert chain.hit_rate > large.hit_rate + 0.1


def test_a_fast_backup_costs_tokens_only_after_a_miss():
    assert figures(backup="none").tokens_per_round < figures().tokens_per_round
    assert figures(backup="none", budget=(K + 1) * VOCAB).rounds == figures().rounds


@pytest.mark.parametrize("seed", range(6))
def test_a_tree_holds_the_likeliest_paths(seed):
    """At a depth of 2, a step is wide enough for every node that could have a child among the best."""
    proposer = Proposer(ModelDrafter(TableRunner(PagePool(99, 4), VOCAB), SharedNoise(), VOCAB, 99), VOCAB)
    speculator = InlineSpeculator(proposer, 99)
    speculator.open(Open(0, [seed], [], ResolvedSamplingParams(), TreeConfig.tree(5, 2)))

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)

    proposer.builder.calibration.token_probs = lambda candidates, *kinds, **more: softmax(candidates.scores)
    [proposal] = speculator.propose([DraftRequest(0, [1], 5, 2)], DraftParams())

    first = softmax(logits_after(bytes([seed, 1]), VOCAB))
    path_probs = {(token,): first[token] for token in range(VOCAB)}
    for token in range(VOCAB):
        second = softmax(logits_after(bytes([seed, 1, token]), VOCAB))
        path_probs |= {(token, after): first[token] * second[after] for after in range(VOCAB)}
    sent = []
    for token, parent in zip(proposal.tokens, proposal.parents, strict=True):
        sent.append((*(sent[parent] if parent >= 0 else ()), token))
    assert sent == sorted(path_probs, key=path_probs.get, reverse=True)[:5]
