"""Sampling on the device against the CPU's, and how often the host waits for it."""

import traceback

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from saguaro import LLM, SamplingParams
from saguaro.ops.cpu import CpuBackend
from saguaro.sampling.grammar import Grammars
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.sites import Sites
from saguaro.sampling.state import Rules, Sampler
from tests import tiny
from tests.rig import TOKENIZER

OPTIONS = [
    {"temperature": 0},
    {},
    {"top_k": 1},
    {"top_k": 5, "temperature": 2.0},
    {"top_k": 9999},
    {"top_p": 0.6},
    {"top_p": 1e-9},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.01, "temperature": 0.6},
    {"repetition_penalty": 1.8},
    {"frequency_penalty": 1.5, "presence_penalty": -0.5, "top_p": 0.9},
    {"logit_bias": {3: 9.0, 4: -100.0, 0: 2.0, 999: 5.0}},
    {"logit_bias": {7: 30.0}, "end_ids": (7, 0), "first_end": 43},
    {"grammar": "start: /[a-f]+/", "top_k": 3},
]


def sites():
    """A root and a child for each option, in one batch."""
    samplers = []
    for key, options in enumerate(OPTIONS):
        sampler = Sampler(Rules(key=key, **{"temperature": 1.0} | options), range(40), Grammars(TOKENIZER.as_json))
        for token in TOKENIZER.encode("aa", special_tokens=False):
            sampler.advance(token)
        samplers.append(sampler)
    nodes = np.arange(2 * len(OPTIONS))
    return Sites(samplers, nodes // 2, nodes % 2, nodes, nodes // 2 * 2, np.full(len(nodes), 65))


def test_every_option_gives_the_cpus_tokens(backend):
    logits = 2 * torch.randn(2 * len(OPTIONS), tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    logits[:, :70] += 2  # so that the penalties matter
    sides = [(backend, lambda: logits.to(backend.device, copy=True)), (CpuBackend(), lambda: logits.numpy().copy())]
    ours, theirs = (SharedNoise().decide(on, own(), sites(), {}) for on, own in sides)
    assert ours == theirs
    assert ours[-4:-2] != [7, 7] and ours[-3] == 7  # min_tokens ends between the two rows
    ours, theirs = (SharedNoise().guess(on, own(), sites(), 4, None) for on, own in sides)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)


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


@pytest.mark.parametrize("tree_nodes", [None, 4])
def test_the_host_waits_once_in_a_verification_and_once_in_a_draft_step(backend, small, device, tree_nodes):
    params = SamplingParams(
        seed=1, max_tokens=6, min_tokens=4, top_k=9, top_p=0.9, min_p=0.01, repetition_penalty=1.2, logit_bias={3: 1.0}
    )
    options = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    with LLM(small, small, mode="sd", lookahead=2, tree_nodes=tree_nodes, **options) as llm:
        waits, rounds = Waits(), []

        class Observer:
            def observe(self, round):
                rounds.append((waits.sides.count("target"), waits.sides.count("draft"), len(round.draft_steps)))
                waits.sides.clear()

        tiny.engine_of(llm).observers.append(Observer())
        with waits:
            llm.generate([1, 2, 3], params)
    assert max(steps for _, _, steps in rounds) == 2
    assert all((target, draft) == (1, steps) for target, draft, steps in rounds), rounds
