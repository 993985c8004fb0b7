"""With `repeat_last_n`, only the last tokens are penalised, in a proposal's rows too."""

from collections import Counter

import pytest

from saguaro import SamplingParams
from tests import tiny
from tests.rig import Rig, logits_after

VOCAB, PROMPT, LENGTH = 12, [1, 2, 3, 1, 4], 40


def by_definition(window):
    tokens = list(PROMPT)
    for _ in range(LENGTH):
        logits = logits_after(bytes(tokens), VOCAB).copy()
        start = 0 if window < 0 else max(0, len(tokens) - window)
        for token in set(tokens[start:]):
            logits[token] *= 1.5 if logits[token] < 0 else 1 / 1.5
        for token, count in Counter(tokens[max(start, len(PROMPT)) :]).items():
            logits[token] -= 0.25 * count + 0.5
        tokens.append(int(logits.argmax()))
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize("options", [{"lookahead": 0}, {"lookahead": 5, "blur": 0.1}, {"nodes": 9}], ids=str)
def test_each_window_gives_the_tokens_of_its_definition(options):
    windows = [-1, 0, 1, 2, 7, 100]
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.25, "presence_penalty": 0.5}
    params = [SamplingParams(temperature=0, max_tokens=LENGTH, repeat_last_n=one, **penalties) for one in windows]
    texts = tiny.ids(Rig(VOCAB, **options).generate([PROMPT] * len(windows), params))
    assert texts == list(map(by_definition, windows))
    assert len(set(map(tuple, texts))) == len(windows) - 1  # a window of 100 holds everything
