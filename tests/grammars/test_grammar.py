import json
import random

import numpy as np
import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.grammars.compiler import Grammars
from saguaro.grammars.schemas import as_lark
from tests import tiny
from tests.rig import TOKENIZER

ITEM = {
    "type": "object",
    "properties": {"the": {"enum": ["one", "other", 7]}},
    "required": ["the"],
    "additionalProperties": False,
}
WANTED = {"json": {"type": "array", "items": ITEM, "minItems": 1, "maxItems": 3}}


def test_walking_the_tree_gives_the_masks_of_a_fresh_parser():
    grammars, rng, ended = Grammars(TOKENIZER.as_json), random.Random(0), 0
    nodes = [(grammars.start(as_lark(WANTED)), [])]
    for _ in range(600):
        node, tokens = rng.choice(nodes[-2:] if rng.random() < 0.97 else nodes)
        fresh = grammars.start(as_lark(WANTED))
        for token in tokens:
            fresh = fresh.after(token)
        allowed = node.allowed(tiny.VOCAB, (tiny.EOS,))
        assert np.array_equal(allowed, fresh.allowed(tiny.VOCAB, (tiny.EOS,)))
        assert not node.after(rng.choice([3, tiny.BOS, 9999])).allowed(tiny.VOCAB, ()).any()
        if allowed[tiny.EOS]:
            ended += bool(json.loads(TOKENIZER.decode(tokens)))
        else:
            token = int(rng.choice(np.flatnonzero(allowed)))
            nodes.append((node.after(token), [*tokens, token]))
    assert ended


PARAMS = [SamplingParams(seed=seed, structured_outputs=WANTED) for seed in range(4)]


def test_the_draft_follows_the_grammar_and_the_text_is_the_same(speculative, plain):
    results = speculative.generate(["a"] * 4, PARAMS)
    assert tiny.ids(results) == tiny.ids(plain.generate(["a"] * 4, PARAMS))
    assert all(item["the"] in ("one", "other", 7) for result in results for item in json.loads(result.outputs[0].text))
    assert max(result.stats.tokens_per_round for result in results) > 2.5


def test_a_draft_that_proposes_prose(target, draft, plain):
    prompts = ['[{"the cat sat on the mat, "the": "on and on'] * 4
    with LLM(target, "ngram", mode="sd", lookahead=4) as llm:
        assert tiny.ids(llm.generate(prompts, PARAMS)) == tiny.ids(plain.generate(prompts, PARAMS))
    with LLM(target, draft, mode="sd", coupling="rejection", lookahead=4) as llm:
        assert all(json.loads(result.outputs[0].text) for result in llm.generate(prompts, PARAMS))


@pytest.mark.parametrize("wanted", [{"grammar": "start: missing"}, {"json": "{"}, {"regex": "("}, {"xml": "a"}, "json"])
def test_a_grammar_that_cannot_be_used(plain, wanted):
    with pytest.raises(SaguaroError, match=r"cannot be used|must be"):
        plain.generate("a", SamplingParams(structured_outputs=wanted))
