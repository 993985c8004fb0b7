"""Hidden states into and out of a pass."""

import random

import numpy as np
import pytest
import torch

from saguaro.kv.batch import Batch, MaskedBlock, Span
from saguaro.models.aux_states import AuxLayers
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.reference import TorchBackend
from saguaro.ops.rules import Attending, KvShape
from tests import tiny
from tests.families.cases import model_of

TEXT = random.Random(0).choices(range(256), k=30)
BACKENDS = [CpuBackend, TorchBackend]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["smollm3", "qwen3.5", "gemma4 small"])
def test_taps_are_transformers_hidden_states_and_change_no_logit(case, backend, tmp_path):
    folder, layers = tiny.save(model_of(case), tmp_path), (3, 0, 4, 1)
    every = model_of(case)(torch.tensor([TEXT]), use_cache=False, output_hidden_states=True).hidden_states
    expected = torch.cat([every[layer][0] for layer in layers], 1)
    span = Span(TEXT, 0, [0, 1], 2)
    without_states = tiny.forward(tiny.runner_for(folder, backend()), [span])
    for reads_cache, rows in ((False, range(30)), (True, range(28, 30))):
        runner = tiny.runner_for(folder, backend(), aux_layers=AuxLayers(layers, reads_cache))
        torch.testing.assert_close(
            tiny.forward(runner, [span]), without_states, rtol=0, atol=1e-4 * (backend is TorchBackend)
        )
        [data] = runner.kept_states.read([rows])
        found = torch.frombuffer(bytearray(data), dtype=torch.bfloat16).view(len(rows), -1).float()
        torch.testing.assert_close(found, expected[rows], rtol=2**-8, atol=1e-3)


def test_halves_are_bfloat16():
    numbers = np.random.default_rng(0).normal(size=1000).astype(np.float32) * np.float32(1e6)
    arrays = CpuBackend.state_arrays
    rounded = arrays.from_halves(arrays.to_halves(numbers))
    assert torch.equal(torch.from_numpy(rounded), torch.from_numpy(numbers).bfloat16().float())


@pytest.mark.parametrize("backend", BACKENDS)
def test_spreading_logits_over_another_vocabulary(backend):
    logits = backend().vector([[1.0, 2.0, 3.0, 4.0], [8.0, 7.0, 6.0, 5.0]])
    assert backend().spread(logits, np.array([[2, 2, -1, 0]]), 3).tolist() == [[4, -np.inf, 2], [5, -np.inf, 8]]
    assert backend().spread(logits, np.array([[0, 1, 2, 9], [1, 0, 0, 1]]), 2).tolist() == [[1, 2], [7, 8]]


def test_a_block_that_lacks_slots_is_refused():
    backend = CpuBackend()
    cache, frequencies = backend.kv_cache(KvShape(1, 16), 32, "float32"), backend.vector(np.ones(8))
    rule = Attending(1, 0.25, block=4)
    run = backend.compile(lambda ops: ops.attention(ops.states(), ops.rotary(frequencies, 1), cache, rule), 48)

    def batch(rows):
        block = MaskedBlock([0] * rows, 2, [0], list(range(16, 16 + rows)), 0)
        return Batch.of_blocks([block], 16)._replace(states=np.ones((rows, 48), np.float32))

    assert run(batch(4)).logits.shape == (4, 16)
    for rows in (3, 6):
        with pytest.raises(IndexError):
            run(batch(rows))
