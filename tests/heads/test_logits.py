"""Each head's logits against its oracle's, as the real engine asks for them."""

import importlib.util
import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from saguaro import SamplingParams
from saguaro.config import Settings
from saguaro.drafters.heads.assistant import AssistantDrafter
from saguaro.drafters.heads.block import BlockDrafter
from saguaro.drafters.heads.stepping import SteppingDrafter
from saguaro.kv.hybrid import pool_of
from saguaro.kv.pages import HybridConfig
from saguaro.launch.models import aux_layers_of, draft_model, open_draft, open_target, target_model
from saguaro.machine.placement import Placement
from saguaro.runtime.heads import AssistantRunner, BlockRunner
from saguaro.sampling.shared_noise import SharedNoise
from tests import tiny
from tests.heads.oracles import HEADS, IN_SPECULATORS, KINDS, DFlash, Mistakes
from tests.rig import Rig

LOOKAHEAD, PAGE, SEATS = 3, 4, 3
TEXT = random.Random(0).choices(range(256), k=60)
PROMPTS = [TEXT[:30], TEXT[40:47]]
PARAMS = SamplingParams(temperature=1.0, seed=3, max_tokens=26)
# The target's states are rounded to 8 bits, and now and then the two sides round one apart.
TOLERANCE = 0.03
# Most tests compare only this many of their guesses.
COMPARED = 12


class Seen(NamedTuple):
    text: list[int]
    fresh: int  # how many of its tokens the target would have chosen, had the head waited
    late: int | None  # and had it not, for a branch that was cached
    logits: np.ndarray


class Spy(SharedNoise):
    """Notes the logits of each guess. It then makes the guess right or wrong, so that every offset gets rejected."""

    def __init__(self, texts):
        self.texts, self.seen, self.trees = texts, [], None

    def draft(self, backend, logits, sites, num_candidates, proposing):
        nodes = self.trees.nodes
        for row, node in enumerate(sites.nodes.tolist()):
            verified = self.trees.sequences[nodes.seq_index[node]].tokens
            text, start = verified + self.trees.path(node), nodes.branch[node]
            late = len(verified) if nodes.weight[node] > 0 else None
            self.seen.append(Seen(text, len(verified) + int(nodes.depth[start]), late, np.array(logits[row].tolist())))
            for whole in self.texts:
                if whole[: len(text)] == text and len(text) < len(whole):
                    logits[row, whole[len(text)]] = 60
                    if len(text) % 15 in (0, 1, 3, 6, 10):
                        logits[row, (whole[len(text)] + 1) % 256] = 80
        return super().draft(backend, logits, sites, num_candidates, proposing)


def rig_of(oracle, spy=None, pages=200, backend="auto", device="cpu", draft_on=None, **options):
    """`draft_on` has a back end and a device, where those are not the target's."""
    settings = Settings(oracle.model, oracle.draft, draft_quantization="none", backend=backend)
    checkpoint = open_draft(settings, oracle.draft)
    target = replace(target_model(settings, open_target(settings), device, {}), aux_layers=aux_layers_of(checkpoint))
    draft_backend, draft_device = draft_on or (backend, device)
    draft = replace(draft_model(settings, checkpoint, draft_device), backend=draft_backend)

    def runner(model, pages, scratch_tokens, *more):
        shape = model.checkpoint.architecture
        hybrid = HybridConfig(shape.window, shape.is_recurrent, SEATS, 6, 64, scratch_tokens)
        pool = pool_of(pages, PAGE, 50, hybrid if shape.window or shape.is_recurrent else None)
        return model.runner(Placement(model.device, 1), pool, *more)

    def drafter(runner, coupling, vocab, rows):
        if isinstance(runner, AssistantRunner):
            made = AssistantDrafter(runner, coupling)
        else:
            made = (BlockDrafter if isinstance(runner, BlockRunner) else SteppingDrafter)(runner, coupling, vocab, rows)
        candidates_after = made.candidates_after

        def noting_the_trees(trees, nodes, proposing):
            coupling.trees = trees
            return candidates_after(trees, nodes, proposing)

        made.candidates_after = noting_the_trees
        return made

    started = runner(target, pages, 0)
    runners = started, lambda: runner(draft, 200, 120, started)
    options = {"lookahead": LOOKAHEAD, "rows": 64, "in_turns": True, "drafter": drafter} | options
    return Rig(tiny.VOCAB, coupling=spy, runners=runners, pages=pages, sequences=SEATS, **options)


def spied(oracle, prompts, params=PARAMS, **options):
    """A rig that has run these lists of prompts in turn, and its guesses for the last list."""
    plain = rig_of(oracle, lookahead=0)
    every = [prompt for batch in prompts for prompt in batch]
    spy = Spy([prompt + output for prompt, output in zip(every, tiny.ids(plain.generate(every, params)), strict=True)])
    rig = rig_of(oracle, spy, **options)
    for batch in prompts:
        spy.seen.clear()
        rig.results = rig.generate(batch, params)
        assert all(prompt + output in spy.texts for prompt, output in zip(batch, tiny.ids(rig.results), strict=True))
    rig.assert_all_free()
    return rig, spy.seen


def distance(ours, theirs):
    """Over the tokens that we keep, which must include the oracle's best. A constant does not count."""
    kept = np.isfinite(ours) & theirs.isfinite().numpy()
    # Where both keep only the best tokens, the last of those may be a tie.
    if not kept[int(theirs.argmax())] or kept.sum() < max(39, np.isfinite(ours).sum() - 1):
        return np.inf
    differences = ours[kept] - theirs.numpy()[kept]
    return np.abs(differences - np.median(differences)).max()


def errors(oracle, seen, most=COMPARED):
    """For each guess, on the target's states and on late ones."""
    found = []
    with torch.no_grad():
        for text, fresh, late, logits in random.Random(0).sample(seen, min(most, len(seen))):
            if late is None:
                found.append((distance(logits, oracle.logits(text, fresh)), np.inf))
                continue
            known = {"known": fresh} if isinstance(oracle, DFlash) else {}
            both = oracle.logits(text, fresh), oracle.logits(text, late, **known)
            found.append([distance(logits, one) for one in both])
    return np.array(found)


def assert_agrees(oracle, seen, most=COMPARED):
    assert len(seen) >= COMPARED
    assert errors(oracle, seen, most).min(1).max() < TOLERANCE


@pytest.fixture(params=[*HEADS, *IN_SPECULATORS])
def any_head(request, oracle_of):
    if request.param in IN_SPECULATORS and not importlib.util.find_spec("speculators"):
        pytest.skip("tests/heads/check-speculators runs this")
    return oracle_of(request.param)


def test_after_a_rejection_at_each_offset(any_head):
    rig, seen = spied(any_head, [PROMPTS])
    rounds = [one for round in rig.rounds for one in round.sequences if one.drafted == LOOKAHEAD]
    assert {one.accepted for one in rounds} == set(range(LOOKAHEAD + 1))
    assert {len(one.text) - one.fresh for one in seen} == set(range(LOOKAHEAD))
    assert_agrees(any_head, seen, most=len(seen))


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_tree_after_a_prefix_hit(oracle_of, kind):
    rig, seen = spied(oracle_of(kind), [[TEXT[:30]], [TEXT[:29] + TEXT[50:55]]], nodes=7)
    assert rig.results[0].num_cached_tokens >= 24
    assert_agrees(oracle_of(kind), seen)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_prefix_that_differs_in_its_first_token_is_another(oracle_of, kind):
    assert_agrees(oracle_of(kind), spied(oracle_of(kind), [[TEXT[:9]], [[7, *TEXT[1:9]]]])[1][:COMPARED])


@pytest.mark.parametrize("kind", KINDS)
def test_after_pre_emption_and_a_prompt_in_chunks(oracle_of, kind):
    rig, seen = spied(oracle_of(kind), [PROMPTS], pages=18, rows=16)
    assert any(round.preempted for round in rig.rounds)
    assert_agrees(oracle_of(kind), seen[-COMPARED:])


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_drafting_ahead_uses_late_states_and_then_the_targets(oracle_of, kind):
    rig, seen = spied(oracle_of(kind), [PROMPTS], in_turns=False, budget=12)
    assert sum(bool(one.hit) for round in rig.rounds for one in round.sequences) > 5
    assert sum(round.accuracy.right_when_redone for round in rig.rounds) > 0
    cached = errors(oracle_of(kind), [one for one in seen if one.late])
    assert cached.min(1).max() < TOLERANCE
    assert (cached[:, 1] < TOLERANCE).any()
    # Whatever a hit left behind has been redone.
    assert_agrees(oracle_of(kind), [one for one in seen if not one.late])


def test_a_hit_too_long_for_a_late_block_waits_for_a_whole_one(oracle_of):
    rig, _ = spied(oracle_of("dflash"), [PROMPTS[:1]], in_turns=False, budget=16)
    rounds = [one for round in rig.rounds for one in round.sequences][:-2]
    after_long_hits = [now for before, now in itertools.pairwise(rounds) if now.hit and before.accepted == LOOKAHEAD]
    assert {one.drafted for one in after_long_hits} == {LOOKAHEAD}


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
def test_a_new_speculator_is_told_the_states_that_it_missed(oracle_of, kind, monkeypatch):
    monkeypatch.setattr("saguaro.engine.state_feed.MAX_BYTES", 4000)
    monkeypatch.setattr("saguaro.transport.remote.RemoteSpeculator._give_up", lambda self, reason: self.shutdown())
    spy = Spy([])
    rig = rig_of(oracle_of(kind), spy, in_turns=False)
    request = rig.add(PROMPTS[0], PARAMS)
    for _ in range(8):
        rig.engine.step()
    rig.link.dead, spy.seen = True, []
    while not request.sequences[0].finish_reason:
        rig.engine.step()
    assert_agrees(oracle_of(kind), spy.seen)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_ops_agree_too(oracle_of, kind):
    assert_agrees(oracle_of(kind), spied(oracle_of(kind), [PROMPTS[1:]], backend="torch")[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mistake", [Mistakes(tap=-1), Mistakes(position=1)], ids=["tap", "position"])
def test_an_error_of_one_would_show(oracle_of, kind, mistake, monkeypatch):
    oracle = oracle_of(kind)
    _, seen = spied(oracle, [PROMPTS[1:]])
    monkeypatch.setattr(oracle, "mistakes", mistake)
    assert np.median(errors(oracle, seen[:5])[:, 0]) > 2 * TOLERANCE
