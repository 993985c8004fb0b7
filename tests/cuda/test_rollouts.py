"""A draft whose steps stay on the device: what it guesses, and how often the host waits."""

import traceback

import numpy as np
import pytest
from torch.overrides import TorchFunctionMode

from saguaro import LLM, SamplingParams
from saguaro.config import Settings
from saguaro.launch.drafting import ahead_of, num_candidates_of
from saguaro.ops.transfers import Marker
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.messages import DraftRequest, Open
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.families.cases import model_of
from tests.speculation.by_hand import propose

SAMPLING = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "logit_bias": {3: 1.0}}
RULES = [
    ResolvedSamplingParams(key=1, temperature=1.0, frequency_penalty=2.0, **SAMPLING),
    ResolvedSamplingParams(key=2),
]
FREE_TREE = TreeConfig.tree(3, 2, fixed_depth=False, fixed_size=False)


class Waits(TorchFunctionMode):
    """Notes each call of Saguaro's that would make the host wait for a real device, by the side that made it."""

    READS = frozenset({"numpy", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"})

    def __init__(self):
        super().__init__()
        self.sides = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if getattr(function, "__name__", "") in self.READS:
            files = [frame.filename for frame in traceback.extract_stack()]
            if not any("/triton/" in file for file in files):  # its interpreter stands for the device
                self.sides.append("target" if any(file.endswith("verifier.py") for file in files) else "draft")
        return function(*arguments, **options or {})


def ahead(folder, backend, shape, budget=2, sampling_params=RULES):
    from saguaro.drafters.rollout.drafter import RolloutDrafter

    runner, settings = (
        tiny.runner_for(folder, backend),
        Settings("tiny", lookahead=2, backup="draft", cache_budget=budget),
    )
    runner.pool.scratch_tokens = 128
    speculator = ahead_of(RolloutDrafter(runner, tiny.VOCAB, 64, num_candidates_of(settings)), settings, tiny.VOCAB, 64)
    for number, own in enumerate(sampling_params):
        speculator.proposer.open(Open(number, [1, 2 + number], [], own, shape))
    return speculator


def assert_candidates_are_the_cpus(trees, folder):
    """Every guess is made again from its node's whole text, with nothing cached."""
    checked = 0
    for node in np.flatnonzero(trees.nodes.candidate_row >= 0):
        row, sequence = trees.nodes.candidate_row[node], trees.sequences[trees.nodes.seq_index[node]]
        if trees.candidates.tokens[row, 0] >= 0:
            runner, text = tiny.runner_for(folder), sequence.tokens + trees.path(node)
            table = runner.pool.table()
            table.reserve(len(text))
            logits = runner.forward([table.span(text, 1)])
            metadata = trees.sampling_metadata(np.array([node]))
            expected = SharedNoise().draft(runner.backend, logits, metadata, trees.num_candidates, None)
            assert trees.candidates.tokens[row, 0] == expected.tokens[0, 0]
            np.testing.assert_allclose(trees.candidates.scores[row], expected.scores[0], atol=5e-3)
            checked += 1
    return checked


def requests_after(trees, hits):
    """The likeliest cached outcome of each sequence, or else a token that nobody guessed."""
    requests, nodes = [], trees.nodes
    for seq_index, is_hit in enumerate(hits):
        weights = nodes.weight * (nodes.seq_index == seq_index) * (nodes.level == 0)
        unguessed = min(set(range(tiny.VOCAB)) - set(nodes.token.tolist()))
        requests.append(DraftRequest(seq_index, trees.path(weights.argmax()) if is_hit else [unguessed], 9, 9))
    return requests


@pytest.mark.parametrize("case", [None, slow_if_interpreted("lfm2"), slow_if_interpreted("gemma3")])
def test_a_rollout_guesses_what_single_steps_would(backend, small, case, tmp_path):
    """The short convolution reads a second set of slots, and a window's pass is no graph."""
    folder = tiny.save(model_of(case), tmp_path) if case else small
    sampling_params = RULES[: 1 if case else 2]
    speculator = ahead(folder, backend, TreeConfig.tree(3, 2), budget=1, sampling_params=sampling_params)
    trees = speculator.proposer.trees
    for hits in [(False, False), (True, False)]:
        proposals = propose(speculator, requests_after(trees, hits[: len(sampling_params)]), DraftParams())
        assert [len(proposal.tokens) for proposal in proposals] == [3] * len(sampling_params)
        while speculator.work():
            pass
        assert assert_candidates_are_the_cpus(trees, folder) == 4 * len(sampling_params)
    for number in range(len(sampling_params)):
        speculator.proposer.close(number)
    assert speculator.proposer.primary.held_pages() == 0


@pytest.mark.parametrize("tree_nodes", [None, slow_if_interpreted(4)])
def test_in_turns_the_host_waits_once_on_each_side(backend, small, device, tree_nodes):
    params = SamplingParams(seed=1, max_tokens=6, min_tokens=5, **SAMPLING)
    options = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    with LLM(small, small, mode="sd", lookahead=3, tree_nodes=tree_nodes, draft_quantization="none", **options) as llm:
        waits, rounds = Waits(), []

        class Observer:
            def observe(self, round):
                rounds.append((waits.sides.count("target"), waits.sides.count("draft"), len(round.draft_steps)))
                waits.sides.clear()

        tiny.engine_of(llm).observers.append(Observer())
        with waits:
            [result] = llm.generate([1, 2, 3], params)
    assert (1, 1, 3) in rounds
    assert all(target == 1 and draft <= 1 for target, draft, _ in rounds), rounds
    if not tree_nodes:
        assert result.stats.accepted_tokens == result.stats.drafted_tokens


@pytest.mark.parametrize("shape", [slow_if_interpreted(TreeConfig.chain(2)), slow_if_interpreted(FREE_TREE)])
def test_ahead_the_host_waits_once_however_slow_the_device(backend, small, monkeypatch, shape):
    monkeypatch.setattr(Marker, "is_passed", lambda marker: False)
    speculator = ahead(small, backend, shape, budget=1)
    trees = speculator.proposer.trees
    for hits in [(False, False), (True, True), (True, False)]:
        requests = requests_after(trees, hits)
        with Waits() as waits:
            proposals = propose(speculator, requests, DraftParams(acceptance=0.99))
            for _ in range(5):
                speculator.work()
        assert waits.sides == ["draft"]
        assert all(proposal.tokens for proposal in proposals)
        assert [bool(proposal.hit) for proposal in proposals] == list(hits)


def test_a_grammar_goes_step_by_step(backend, small, device):
    params = SamplingParams(seed=1, max_tokens=5, structured_outputs={"grammar": "start: /[a-f]{20}/"})
    options = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    with LLM(small, small, mode="sd", lookahead=2, draft_quantization="none", **options) as llm:
        [result] = llm.generate([1, 2, 3], params)
    assert result.stats.accepted_tokens == result.stats.drafted_tokens > 0
