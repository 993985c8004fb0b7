"""Every family, as target and as draft, gives the tokens of plain decoding however it is run."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from saguaro import LLM, SamplingParams
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.kv.batch import POSITION, SLOT
from saguaro.kv.hybrid import pool_of
from saguaro.kv.pages import HybridConfig
from saguaro.models.shard import Shard
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.runner import Runner
from tests import tiny
from tests.families.cases import CASES, USUAL, logits_of, model_of
from tests.gguf_writer import write
from tests.rig import Rig

PAGE, STATE_SLOTS, LOOKAHEAD = 4, 3, 3
TEXT = random.Random(0).choices(range(250), k=100)
PROMPTS = [TEXT[:45], TEXT[:30] + TEXT[50:64], TEXT[70:71]]
PARAMS = [
    SamplingParams(temperature=temperature, seed=seed, max_tokens=30) for seed, temperature in enumerate((1, 0.7, 0))
]


class ErringRunner(Runner):
    """A draft that puts the best token second, at positions that lie 1, 2, 3 and more apart."""

    def compute(self, batch):
        outputs = super().compute(batch)
        for row, position in zip(outputs.logits, batch.rows[batch.outputs, POSITION], strict=True):
            if position % 15 in (0, 1, 3, 6, 10):
                row[row.argmax()] = sorted(row)[-2] - 0.01
        return outputs


@functools.cache
def decoder_of(folder, quantization):
    return load_decoder(open_model(folder), CpuBackend(), Precision(quantization=quantization))


@pytest.fixture(params=CASES)
def rig_of(request, folder_of):
    """The usual shapes run quantised, and the others in float32."""
    case = request.param

    def runner(is_draft, pages, rows, threads):
        decoder = decoder_of(folder_of(case), "int8" if case in USUAL else "none")
        shape = decoder.architecture
        hybrid = HybridConfig(shape.window, shape.is_recurrent, STATE_SLOTS, 6, rows, scratch_tokens=80 * is_draft)
        pool = pool_of(pages, PAGE, 50, hybrid if shape.window or shape.is_recurrent else None)
        return (ErringRunner if is_draft else Runner)(decoder, CpuBackend(threads), pool)

    def rig(pages=200, rows=64, threads=1, **options):
        runners = runner(False, pages, rows, threads), lambda: runner(True, 200, rows, threads)
        return Rig(
            tiny.VOCAB,
            runners=runners,
            pages=pages,
            rows=rows,
            sequences=STATE_SLOTS,
            **{"lookahead": LOOKAHEAD} | options,
        )

    return rig


def alone(rig_of, prompt, params):
    """With no draft, batch or cache."""
    return tiny.ids(rig_of(lookahead=0, rows=128).generate([prompt], params))[0]


def test_the_same_tokens(rig_of):
    expected = [alone(rig_of, *request) for request in zip(PROMPTS, PARAMS, strict=True)]

    def rounds_of(rig):
        assert tiny.ids(rig.generate(PROMPTS, PARAMS)) == expected
        rig.assert_all_free()
        return rig.rounds

    chains = [
        one for in_turns in (True, False) for round in rounds_of(rig_of(in_turns=in_turns)) for one in round.sequences
    ]
    assert {one.accepted for one in chains if one.drafted == LOOKAHEAD} == set(range(LOOKAHEAD + 1))
    assert any(one.hit for one in chains)
    for in_turns in (True, False):
        trees = [one for round in rounds_of(rig_of(in_turns=in_turns, nodes=9)) for one in round.sequences]
        assert any(one.drafted > one.depth and one.accepted for one in trees)
    assert any(round.preempted for round in rounds_of(rig_of(pages=22)))
    assert max(round.prefill_rows for round in rounds_of(rig_of(rows=7, threads=2))) == 7


def test_a_prefix_hit(rig_of):
    rig, params = rig_of(), SamplingParams(seed=1, max_tokens=8)
    [answer] = tiny.ids(rig.generate([TEXT[:50]], params))
    # The next turn, then two requests that share only a system prompt with it. The first of them finds where it ends.
    for prompt, least in ((TEXT[:50] + answer + [7], 44), (TEXT[:22] + TEXT[60:], 0), (TEXT[:22] + TEXT[80:], 20)):
        [result] = rig.generate([prompt], params)
        assert result.outputs[0].token_ids == alone(rig_of, prompt, params)
        assert result.num_cached_tokens >= least


@pytest.mark.parametrize("case", ["qwen3.5 moe", "gemma4 small", "lfm2"])
def test_the_reference_ops_commit_and_resume_alike(case, folder_of):
    params, found = SamplingParams(seed=1, max_tokens=12), []
    for options in ({}, {"backend": "torch", "draft": folder_of(case), "mode": "sd", "lookahead": 3, "tree_nodes": 5}):
        with LLM(folder_of(case), **options) as llm:
            results = [llm.generate([prompt], params)[0] for prompt in (TEXT[:40], TEXT[:45])]
        found.append(tiny.ids(results))
        assert results[1].num_cached_tokens == 32
    assert found[0] == found[1]


def sharded_logits(path, ranks, tokens):
    """Each rank is a thread."""
    meeting, parts = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        def reduce(part):
            parts[rank] = part.clone()
            meeting.wait()
            part.copy_(sum(parts))
            meeting.wait()

        return tiny.all_logits(tiny.runner_for(path, shard=Shard(rank, ranks), reduce=reduce), tokens)

    with ThreadPoolExecutor(ranks) as threads:
        return torch.cat(list(threads.map(run, range(ranks))), 1)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_logits_of_one(case, folder_of, tmp_path):
    expected = logits_of(model_of(case), TEXT[:40])
    for path in [folder_of(case), *([write(model_of(case), tmp_path / "m.gguf")] if case in USUAL else [])]:
        torch.testing.assert_close(sharded_logits(path, 2, TEXT[:40]), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("case", ["qwen3.5 moe", pytest.param("gemma4 small", marks=pytest.mark.slow)])
def test_with_a_speculator_process_and_two_ranks(case, folder_of):
    with LLM(folder_of(case)) as llm:
        expected = tiny.ids(llm.generate(PROMPTS, PARAMS))
    options = {"mode": "ssd", "lookahead": 3, "tree_nodes": 6, "tensor_parallel_size": 2}
    with LLM(folder_of(case), folder_of(case), **options) as llm:
        turns = [llm.generate(PROMPTS, PARAMS) for _ in range(2)]
    assert list(map(tiny.ids, turns)) == [expected, expected]
    assert turns[1][0].num_cached_tokens == 32 and turns[1][0].stats.accepted_tokens


def test_a_windows_memory_stays_flat(folder_of):
    window = CASES["mistral"][1]["sliding_window"]
    with LLM(folder_of("mistral"), folder_of("mistral"), mode="sd", lookahead=3) as llm:
        engine, highest = tiny.engine_of(llm), [0]
        runner = engine.verifier.runner
        compute = runner.compute

        def noted(batch):
            highest.append(max(highest[-1], int(batch.recent.rows[:, SLOT].max()) // 16))
            return compute(batch)

        runner.compute = noted
        llm.generate([[1, 2, 3]], SamplingParams(seed=0, max_tokens=30 * window, ignore_eos=True))
    # The number of the highest recent page is how many have ever been written.
    assert highest[len(highest) // 10] == highest[-1] <= window // 16 + 3
