import numpy as np

from saguaro.ops.cpu import CpuBackend
from saguaro.sampling.bias import Bias, add_biases


def test_a_whole_vocabulary_is_neither_repeated_nor_padded_for_others():
    shapes, vocab = [], 2000

    class Watched(CpuBackend):
        def bias(self, logits, biases):
            shapes.append(biases.tokens.shape)
            super().bias(logits, biases)

    whole = Bias({token: token / 8 for token in range(vocab + 5)})
    by_owner = [whole, Bias({3: 1.0}), whole, Bias({}), Bias({4: 2.0, 3: -np.inf})]
    logits = np.ones((6, vocab), np.float32)
    add_biases(Watched(), logits, np.array([0, 1, 2, 3, 4, -1]), by_owner)
    expected = np.ones_like(logits)
    expected[[0, 2]] += np.arange(vocab) / 8
    expected[1, 3], expected[4, 3], expected[4, 4] = 2, -np.inf, 3
    assert np.array_equal(logits, expected)
    assert shapes == [(1, vocab + 5), (2, 2)]
