"""Sampling on the device against the CPU's."""

import numpy as np
import torch

from saguaro.grammars.compiler import Grammars
from saguaro.ops.cpu import CpuBackend
from saguaro.sampling.metadata import SamplingMetadata
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams, Sampler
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


def metadata():
    """A root and a child for each option, in one batch."""
    samplers = []
    for key, options in enumerate(OPTIONS):
        sampling_params = ResolvedSamplingParams(key=key, **{"temperature": 1.0} | options)
        sampler = Sampler(
            sampling_params,
            range(40),
            sampling_params.grammar and Grammars(TOKENIZER.as_json).start(sampling_params.grammar),
        )
        for token in TOKENIZER.encode("aa", special_tokens=False):
            sampler.advance(token)
        samplers.append(sampler)
    nodes = np.arange(2 * len(OPTIONS))
    return SamplingMetadata(samplers, nodes // 2, nodes % 2, nodes, nodes // 2 * 2, np.full(len(nodes), 65))


def test_every_option_gives_the_cpus_tokens(backend):
    logits = 2 * torch.randn(2 * len(OPTIONS), tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    logits[:, :70] += 2  # so that the penalties matter
    sides = [(backend, lambda: logits.to(backend.device, copy=True)), (CpuBackend(), lambda: logits.numpy().copy())]
    ours, theirs = (SharedNoise().decide(on, own(), metadata(), {}) for on, own in sides)
    assert ours == theirs
    assert ours[-4:-2] != [7, 7] and ours[-3] == 7  # min_tokens ends between the two rows
    ours, theirs = (SharedNoise().draft(on, own(), metadata(), 4, None) for on, own in sides)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)
