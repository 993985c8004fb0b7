"""The speculator of SSD, stepped by hand."""

import random

import numpy as np
import pytest

from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.kv.pages import PagePool
from saguaro.launch.drafting import NUM_CANDIDATES, ahead_of
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import DraftRequest, Open
from saguaro.speculation.proposer import Proposer
from tests.rig import TableRunner, logits_after
from tests.speculation.by_hand import propose

VOCAB, K, B = 8, 3, 4
# The pass after a reply, which ranks the bonus tokens after the proposal's last token.
SCORING = [1]


def ranked(history):
    return (-logits_after(bytes(history), VOCAB)).argsort().tolist()


def fresh_draft(history):
    tokens = list(history)
    for _ in range(K):
        tokens.append(ranked(tokens)[0])
    return tokens[-K:]


def request(sequence, verified, nodes=K):
    return DraftRequest(sequence, verified, nodes, K)


def speculator(runner, backup="draft", max_rows=99, **options):
    settings = Settings("t", **{"fan_out": "uniform", "cache_budget": B, "backup": backup} | options)
    return ahead_of(ModelDrafter(runner, SharedNoise(), VOCAB, max_rows), settings, VOCAB, max_rows)


def start(backup="draft", sequences=1, **options):
    """A speculator with a proposal out for each sequence, and its outcomes planned."""
    runner = TableRunner(PagePool(99, 4), VOCAB)
    ahead = speculator(runner, backup, **options)
    for sequence in range(sequences):
        ahead.proposer.open(Open(sequence, [1, 2], [], ResolvedSamplingParams(), TreeConfig.chain(K)))
    ahead.plan()
    sent = propose(ahead, [request(sequence, ranked([1, 2])[:1]) for sequence in range(sequences)])[0].tokens
    runner.passes.clear()
    return ahead, runner, [1, 2, ranked([1, 2])[0]], sent


@pytest.mark.parametrize("accepted", range(K + 1))
@pytest.mark.parametrize("steps", range(K + 1))
def test_a_hit_finishes_only_its_own_branch_and_keeps_its_kv(steps, accepted):
    ahead, runner, history, sent = start()
    for _ in range(steps):
        ahead.work()
    verified = [*sent[:accepted], ranked(history + sent[:accepted])[accepted < K]]
    [proposal] = propose(ahead, [request(0, verified)])
    assert (proposal.hit, proposal.tokens) == (True, fresh_draft(history + verified))
    assert runner.passes == [B] * steps + [1] * (K - steps) + SCORING


@pytest.mark.parametrize("accepted", range(K + 1))
def test_a_miss_drops_everything_and_drafts_afresh(accepted):
    ahead, runner, history, sent = start()
    ahead.work()
    verified = [*sent[:accepted], ranked(history + sent[:accepted])[-1]]
    [proposal] = propose(ahead, [request(0, verified)])
    assert (proposal.hit, proposal.tokens) == (False, fresh_draft(history + verified))
    assert runner.passes == [B] + [1] * K + SCORING


def test_without_interruption_every_branch_is_finished():
    ahead, runner, history, _ = start(interrupt_drafting=False)
    propose(ahead, [request(0, [ranked(history)[1]])])
    assert runner.passes == SCORING + [B] * K


def reply_and_passes(ahead, runner, requests, params):
    """The proposals, and the passes that the verifier had to wait for."""
    runner.passes.clear()
    replies = []
    ahead.run_round(requests, params, 0, lambda sent: replies.append((sent, list(runner.passes))), lambda: True)
    return replies[0]


@pytest.mark.parametrize(("backup", "length"), [("random", K), ("none", 0), ("ngram", 0)])
def test_a_miss_stalls_nobody_under_a_fast_backup(backup, length):
    ahead, runner, history, _ = start(backup, sequences=2)
    ahead.draft_ahead(is_interrupted=lambda: False)
    requests = [request(0, [ranked(history)[1]]), request(1, [ranked(history)[-1]])]
    (hit, miss), passes = reply_and_passes(ahead, runner, requests, DraftParams())
    assert (len(hit.tokens), len(miss.tokens), miss.from_backup, passes) == (K, length, True, [])


@pytest.mark.parametrize("backup", ["draft", "ngram"])
def test_the_policy_chooses_the_backup(backup):
    ahead, runner, history, _ = start("auto")
    [proposal], passes = reply_and_passes(
        ahead, runner, [request(0, [ranked(history)[-1]])], DraftParams(backup=backup)
    )
    assert (proposal.from_backup, passes) == ((True, []) if backup == "ngram" else (False, [1] * K))


def test_no_draft_pass_exceeds_the_limit_on_rows():
    ahead, runner, history, _ = start(sequences=5, max_rows=3)
    ahead.proposer.open(Open(9, [1] * 30, [], ResolvedSamplingParams(), TreeConfig.chain(K)))
    while ahead.work():
        pass
    [proposal] = propose(ahead, [request(4, [ranked(history)[1]])])
    assert (max(runner.passes), proposal.tokens) == (3, fresh_draft([*history, ranked(history)[1]]))


@pytest.mark.parametrize("seed", range(6))
def test_a_tree_that_was_drafted_ahead_is_the_one_drafted_in_turns(seed):
    rng, opening, hits = random.Random(seed), Open(0, [1, seed], [], ResolvedSamplingParams(), TreeConfig.tree(7, K)), 0
    ahead = speculator(TableRunner(PagePool(999, 4), VOCAB), fan_out="probability", cache_budget=12)
    drafter = ModelDrafter(TableRunner(PagePool(999, 4), VOCAB), SharedNoise(), VOCAB, 99)
    inline, verified = InlineSpeculator(Proposer(drafter, NUM_CANDIDATES), 99), [0]
    for one in (ahead, inline):
        one.proposer.open(opening)
        # What each has learnt would otherwise differ.
        one.proposer.builder.calibration.learn = lambda *seen: None
    for _ in range(12):
        for _ in range(rng.randrange(6)):
            ahead.work()
        requests = [request(0, verified, 7)]
        [ours], [theirs] = propose(ahead, requests), inline.propose(requests, DraftParams())
        assert (len(ours.tokens), ours.tokens, ours.parents) == (7, theirs.tokens, theirs.parents)
        chosen = [rng.randrange(VOCAB) for _ in range(8)]
        verified, hits = [chosen[place + 1] for place in (-1, *ours.accepted_path(chosen))], hits + bool(ours.hit)
    assert hits


def test_the_cache_holds_the_likeliest_outcomes_of_a_tree():
    ahead = speculator(TableRunner(PagePool(999, 4), VOCAB), fan_out="probability", cache_budget=10)
    ahead.proposer.open(Open(0, [1, 2], [], ResolvedSamplingParams(), TreeConfig.tree(7, K)))
    propose(ahead, [request(0, [3], 7)])
    ahead.plan()
    trees = ahead.proposer.trees
    nodes, proposed = trees.nodes, trees.proposed()
    sent = {(nodes.parent[node], nodes.token[node]) for node in proposed[1:]}
    path_probs = {
        (node, token): nodes.path_prob[node] * token_probs
        for node in proposed
        for token, token_probs in zip(
            trees.candidates.tokens[nodes.candidate_row[node]],
            trees.token_probs[nodes.candidate_row[node]],
            strict=True,
        )
        if (node, token) not in sent
    }
    cached = np.flatnonzero(nodes.weight)
    assert {*zip(nodes.parent[cached], nodes.token[cached], strict=True)} == {
        *sorted(path_probs, key=path_probs.get)[-10:]
    }


@pytest.mark.parametrize("seed", range(8))
def test_the_drafts_cache_does_not_drift_through_rejections_or_into_shared_pages(seed):
    rng, runner = random.Random(seed), TableRunner(PagePool(999, 4, idle_limit=999), VOCAB)
    ahead = speculator(runner)
    ahead.proposer.open(Open(0, history := [1, 2], [], ResolvedSamplingParams(), TreeConfig.chain(K)))
    sent = []
    for _ in range(7):
        for _ in range(rng.randrange(4)):
            ahead.work()
        accepted = rng.randint(0, len(sent))
        verified = [*sent[:accepted], rng.choice([t for t in range(VOCAB) if [t] != sent[accepted : accepted + 1]])]
        # Another sequence starts with what was proposed, and must not find the pages that are about to change.
        ahead.proposer.open(Open(1, other := history + sent + [0], [], ResolvedSamplingParams(), TreeConfig.chain(K)))
        sent = propose(ahead, [request(0, verified)])[0].tokens
        history = history + verified
        assert sent == fresh_draft(history)
        assert propose(ahead, [request(1, [3])])[0].tokens == fresh_draft([*other, 3])
        ahead.proposer.close(1)
