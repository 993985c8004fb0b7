"""Heads on the CUDA back end: their states stay on the device, and a round waits for it once on each side."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from saguaro import LLM, SamplingParams
from saguaro.launch import drafting
from saguaro.launch.speculators import SpeculatorKind
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.heads import KEPT_LOGITS
from saguaro.sampling.shared_noise import SharedNoise
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.cuda.test_rollouts import Waits
from tests.heads.oracles import HEADS, DFlash
from tests.heads.test_logits import TOLERANCE, errors, rig_of, spied

PROMPTS = [[5, 6, 7], [9, 8]]
CANDIDATES = 6
# Under this much noise, even a head with random weights is often right.
SAMPLED = SamplingParams(temperature=2.0, top_p=0.95, frequency_penalty=1.0, seed=2, max_tokens=7, ignore_eos=True)


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    """Ranking them takes much of the interpreter's time."""
    monkeypatch.setattr(drafting, "num_candidates_of", lambda settings: CANDIDATES)


def oracle_of(kind, folder):
    make, options = HEADS[kind]
    return make(folder, **options)


def plain_text(oracle, prompts, params):
    with LLM(oracle.model, device="cpu") as llm:
        return tiny.ids(llm.generate(prompts, params))


def waits_by_round(engine, waits):
    """A list that gains the waits of the target and of the draft in each round, and the tokens that were drafted."""
    rounds = []

    def observe(round):
        drafted = sum(one.drafted for one in round.sequences)
        rounds.append((waits.sides.count("target"), waits.sides.count("draft"), drafted))
        waits.sides.clear()

    engine.observers.append(SimpleNamespace(observe=observe))
    return rounds


def check_guesses(proposer, oracle):
    """Whenever a proposal is cut, compares each new guess with the oracle's. Returns a list of the errors."""
    found, select, trees = {}, proposer.select, proposer.trees

    def error(node, text, verified):
        known = {"known": len(text) - int(trees.nodes.level[node])} if isinstance(oracle, DFlash) else {}
        logits = oracle.logits(text, verified, **known).numpy()[None]
        if known:  # a block keeps only its best logits
            logits[logits < np.sort(logits[0])[-KEPT_LOGITS]] = -np.inf
        expected = SharedNoise().draft(CpuBackend(), logits, trees.sampling_metadata(np.array([node])), 8, None)
        tokens, scores = (column[trees.nodes.candidate_row[node]] for column in trees.candidates[:2])
        _, ours, theirs = np.intersect1d(tokens[1:], expected.tokens[0, 1:], return_indices=True)
        return np.ptp(scores[1:][ours] - expected.scores[0, 1:][theirs]) if len(ours) > 3 else np.inf

    def checking(outcomes, from_backup):
        nodes = trees.nodes
        for node in np.flatnonzero(nodes.candidate_row >= 0):
            verified = trees.sequences[nodes.seq_index[node]].tokens
            text = verified + trees.path(node)
            fresh = len(verified) + int(nodes.depth[nodes.branch[node]])
            starts = {fresh, len(verified)} if nodes.weight[node] > 0 else {fresh}
            key = (tuple(text), fresh, len(starts))
            is_heads = trees.candidates.tokens[nodes.candidate_row[node], 1] >= 0  # a copied token has no others
            if key not in found and is_heads:
                with torch.no_grad(), torch._C.DisableTorchFunction():
                    found[key] = min(error(node, text, start) for start in starts)
        return select(outcomes, from_backup)

    proposer.select = checking
    return found


def test_states_cross_between_back_ends_as_the_same_bytes(backend):
    host, device = CpuBackend.state_arrays, backend.state_arrays
    numbers = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32) * np.float32(1e6)
    groups = [[3, 0], [4]]
    expected = host.to_bytes(host.to_halves(numbers), groups)
    table = device.to_halves(device.from_host(numbers))
    with Waits() as waits:
        sent = device.to_bytes(table, groups)
        device.put(table, [3], device.zero_halves(1, 6))
        received = device.from_bytes(sent[0], 6)
        assert list(map(len, sent)) == [24, 12]
        assert not waits.sides
        assert list(map(bytes, sent)) == expected
        assert len(waits.sides) == 1
    assert torch.equal(received, device.from_bytes(expected[0], 6))


@pytest.mark.parametrize("kind", list(map(slow_if_interpreted, ["mtp", "assistant, clustered", "eagle3", "dflash 2"])))
def test_a_heads_logits_step_by_step(backend, device, kind, tmp_path):
    oracle, params = oracle_of(kind, tmp_path), SamplingParams(temperature=0, max_tokens=7)
    _, seen = spied(oracle, [PROMPTS[:1]], params, lookahead=2, backend="triton", device=device)
    assert len(seen) >= 3
    assert errors(oracle, seen)[:, 0].max() < TOLERANCE


IN_TURNS = [("eagle3", 5), ("dflash", None), ("dflash 2", 5), ("assistant", None), ("assistant, clustered", 5)]


@pytest.mark.parametrize("case", [("mtp", None), *map(slow_if_interpreted, IN_TURNS)], ids=str)
def test_in_turns_the_host_waits_once_on_each_side(backend, device, case, tmp_path):
    kind, tree_nodes = case
    oracle = oracle_of(kind, tmp_path)
    prompts, params = PROMPTS[: 2 if tree_nodes else 1], replace(SAMPLED, max_tokens=6)
    options = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    options |= {"mode": "sd", "lookahead": 3, "tree_nodes": tree_nodes, "draft_quantization": "none"}
    with LLM(oracle.model, oracle.draft, **options) as llm, Waits() as waits:
        engine = tiny.engine_of(llm)
        rounds, guesses = waits_by_round(engine, waits), check_guesses(engine.speculator.proposer, oracle)
        waits.sides.clear()
        results = llm.generate(prompts, params)
    assert tiny.ids(results) == plain_text(oracle, prompts, params)
    assert all(target == 1 and draft == bool(drafted) for target, draft, drafted in rounds), rounds
    assert max(len(text) - fresh for text, fresh, _ in guesses) == 2
    assert max(guesses.values()) < 2 * TOLERANCE


@pytest.mark.parametrize("kind", list(map(slow_if_interpreted, ["eagle3", "dflash 2"])))
def test_ahead_a_head_also_waits_for_the_proposal_that_it_redoes(backend, device, kind, tmp_path):
    """The target runs on the CPU, so the states come as bytes."""
    oracle, params = oracle_of(kind, tmp_path), replace(SAMPLED, top_p=1.0, max_tokens=8)

    def drafter(runner, coupling, vocab, rows):
        return drafting.gpu_drafter(runner, vocab, rows, CANDIDATES)

    rig = rig_of(oracle, draft_on=("triton", device), drafter=drafter, in_turns=False, lookahead=2, budget=2)
    guesses = check_guesses(rig.link.speculator.proposer, oracle)
    with Waits() as waits:
        rounds = waits_by_round(rig.engine, waits)
        results = rig.generate(PROMPTS[:1], params)
    assert tiny.ids(results) == plain_text(oracle, PROMPTS[:1], params)
    assert {one.hit for round in rig.rounds[:-1] for one in round.sequences} >= {True, False}
    assert max(guesses.values()) < 2 * TOLERANCE
    assert max(draft for _, draft, _ in rounds) == 2, rounds
    rig.assert_all_free()


@pytest.mark.parametrize("kind", [slow_if_interpreted("mtp")])
def test_a_thread_gets_the_states_without_a_download(backend, device, kind, tmp_path, monkeypatch):
    oracle = oracle_of(kind, tmp_path)
    expected = plain_text(oracle, PROMPTS[:1], SAMPLED)
    monkeypatch.setattr("saguaro.launch.plan._speculator_kind", lambda layout, is_remote: SpeculatorKind.THREAD)
    monkeypatch.setattr("saguaro.transport.remote.MIN_DEADLINE_S", 60.0)
    monkeypatch.delattr("saguaro.ops.cuda.state_arrays.BytesOnDevice.__bytes__")
    options = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    with LLM(oracle.model, oracle.draft, mode="ssd", lookahead=2, cache_budget=2, backup="draft", **options) as llm:
        [result] = llm.generate(PROMPTS[:1], SAMPLED)
    assert tiny.ids([result]) == expected
    assert result.stats.accepted_tokens > 0
