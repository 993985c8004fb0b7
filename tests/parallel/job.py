"""Decodes in several modes, under aborts and a jittery speculator. The tests also start it with torchrun."""

import json
import random
import sys
import time

from saguaro import LLM, SamplingParams
from saguaro.drafters.ngram.drafter import NgramDrafter

PROMPTS = ["the cat and the cat and the", "x" * 300, "one"]
PARAMS = [SamplingParams(temperature=t, seed=5, max_tokens=20, ignore_eos=True, logprobs=0) for t in (0, 0.8, 1)]


class JitteryDrafter(NgramDrafter):
    def candidates_after(self, *arguments, **more):
        time.sleep(0.005 * random.random())
        return super().candidates_after(*arguments, **more)


def decode(target, draft, mode, ranks):
    options = {"lookahead": 3, "tree_nodes": 7, "backup": "tests.parallel.job:JitteryDrafter"}
    with LLM(target, draft, mode=mode, tensor_parallel_size=ranks, **options) as llm:
        abandoned = llm.stream("left half-way", SamplingParams(ignore_eos=True))
        next(abandoned)
        results = llm.generate(PROMPTS[:2], PARAMS[:2])
        abandoned.close()
        results += llm.generate(PROMPTS[2:], PARAMS[2:])
    assert mode != "ssd" or results[-1].stats.cache_hits + results[-1].stats.cache_misses > 0
    assert (sum(result.stats.accepted_tokens for result in results) > 0) == (mode != "ar")
    return [[result.outputs[0].token_ids, result.outputs[0].cumulative_logprob] for result in results]


if __name__ == "__main__":
    print("result:", json.dumps(decode(*sys.argv[1:4], int(sys.argv[4]))))
