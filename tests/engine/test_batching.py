"""Many sequences: the same text as alone, and speculation that comes back after every kind of trouble."""

import itertools
import json
from dataclasses import replace

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.launch.drafting import PLANNERS
from saguaro.speculation.drafter import PREFILL_CHUNK
from tests import tiny
from tests.rig import Rig, solo

SAMPLED = SamplingParams(max_tokens=40, seed=1, ignore_eos=True)


def tokens_per_round(rounds):
    return sum(round.tokens for round in rounds) / sum(len(round.sequences) for round in rounds)


@pytest.mark.parametrize("backup", ["auto", "draft", "ngram", "random", "none"])
@pytest.mark.parametrize("planner", PLANNERS)
def test_every_planner_and_backup_gives_the_same_text(planner, backup):
    rig = Rig(planner=planner, backup=backup)
    prompts = [[token] * (1 + 3 * token) for token in range(6)]
    results = rig.generate(prompts, SAMPLED)
    assert tiny.ids(results) == [solo(prompt, SAMPLED) for prompt in prompts]
    assert all(result.stats.cache_hits and result.stats.accepted_tokens for result in results)
    assert any(result.stats.cache_misses for result in results)
    rig.assert_all_free()


@pytest.mark.parametrize("mode", ["ar", "sd", "ssd"])
def test_six_requests_in_a_pool_for_two(target, draft, plain, mode, monkeypatch):
    prompts = [[7] * 20 + [index] for index in range(6)]
    with LLM(target, draft, mode=mode, kv_cache_tokens=128, lookahead=6) as llm:
        scheduler, plans = tiny.engine_of(llm).scheduler, []
        schedule = scheduler.schedule
        monkeypatch.setattr(scheduler, "schedule", lambda *args: plans.append(schedule(*args)) or plans[-1])
        results = llm.generate(prompts, SAMPLED)
        pool = llm._parts.input_processor.pool
        assert pool.free_pages == pool.pages
        with pytest.raises(SaguaroError, match="too long"):
            llm.generate([1] * 128, SAMPLED)
    assert any(plan.preempted for plan in plans)
    assert [result.num_cached_tokens for result in results[:2]] == [0, 16]
    assert tiny.ids(results) == [tiny.ids(plain.generate(prompt, SAMPLED))[0] for prompt in prompts]


def test_samples_differ_repeat_and_read_their_prompt_once():
    rig, params = Rig(), replace(SAMPLED, n=4)
    [result] = rig.generate([[2] * 41], params)
    assert sum(round.prefill_rows for round in rig.rounds) == 41 + 3
    samples = [output.token_ids for output in result.outputs]
    assert len(set(map(tuple, samples))) == 4
    assert samples[0] == solo([2] * 41, SAMPLED)
    assert Rig(lookahead=0).generate([[2] * 41], params)[0].outputs == result.outputs


def test_the_draft_reuses_prefixes_and_its_cache_does_not_drift():
    rig, prompt = Rig(blur=0), [3] * 30
    rig.generate([prompt], SAMPLED)
    first_rows, rig.draft.passes = rig.draft.passes, []
    stats = rig.generate([prompt], SAMPLED)[0].stats
    assert stats.accepted_tokens == stats.drafted_tokens == 29
    assert max(first_rows) >= 30 > 8 > max(rig.draft.passes)


def test_a_long_prompt_starves_nobody_and_then_speculates_itself():
    rig = Rig(blur=0)
    short = rig.add([1], replace(SAMPLED, max_tokens=401))
    long = rig.add([2] * 1500, replace(SAMPLED, max_tokens=300))
    while rig.engine.is_busy:
        rig.engine.step()
    assert short.result().stats.rounds == 100
    assert max(rig.draft.passes) < 50
    # It decodes plainly for at most as many rounds as its prompt has chunks.
    assert long.result().stats.rounds <= 1500 // (PREFILL_CHUNK - 1) + 300 // 4
    assert [one.accepted for round in rig.rounds[-6:-1] for one in round.sequences][-5:] == [3] * 5


@pytest.mark.fallback
@pytest.mark.parametrize("fault", ["dead", "paused"])
def test_speculation_returns_within_the_same_request(fault):
    rig, params = Rig(blur=0), replace(SAMPLED, max_tokens=200)
    request = rig.add([1, 2], params)
    for _ in range(15):
        rig.engine.step()
    setattr(rig.link, fault, True)
    while rig.engine.is_busy:
        rig.engine.step()
    assert request.sequences[0].output == solo([1, 2], params)
    # The next round's proposal may have been made already.
    assert (tokens_per_round(rig.rounds[16:18]), tokens_per_round(rig.rounds[-10:-1])) == (1, 4)


def test_speculation_returns_when_the_draft_pool_has_room_again():
    rig = Rig(blur=0, draft_pages=60)
    rig.add([1] * 200, replace(SAMPLED, max_tokens=30))
    late = rig.add([2] * 120, replace(SAMPLED, max_tokens=90)).sequences[0]
    while rig.engine.is_busy:
        rig.engine.step()
    drafted = [one.accepted for round in rig.rounds for one in round.sequences if one.sequence == late.number]
    assert (drafted[:4], drafted[-5:-1]) == ([0] * 4, [3] * 4)
    rig.assert_all_free()


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_ngram_drafts_without_a_model(target, plain, mode):
    looping = SamplingParams(temperature=0, max_tokens=80, logit_bias={5: 30, 6: 30})
    with LLM(target, "ngram", mode=mode) as llm:
        [result] = llm.generate("ab", replace(looping, logit_bias={5: 100}))
        assert result.stats.tokens_per_round > 2.5
        assert tiny.ids(llm.generate("ab", looping)) == tiny.ids(plain.generate("ab", looping))


def test_the_trace_shows_both_sides_at_work(target, draft, tmp_path):
    with LLM(target, draft, mode="ssd", lookahead=3, trace=tmp_path / "t.json") as llm:
        stats = llm.generate("a", SAMPLED)[0].stats
    events = json.loads((tmp_path / "t.json").read_text())
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    slices = {name: [e for e in events if e["ph"] == "X" and e["tid"] == lane] for name, lane in lanes.items()}
    assert sum(event["name"] == "verify" for event in slices["verifier"]) == stats.rounds
    assert any(event["name"] == "plan" for event in slices["speculator"])
    for lane in slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(lane))


def test_prompt_logprobs_come_in_chunks_and_survive_preemption():
    prompts, params = [[1, 2, 3] * 20, [2, 1] * 30, [4]], SamplingParams(seed=1, max_tokens=30, prompt_logprobs=2)
    crowded = Rig(pages=33, rows=8)
    results = crowded.generate(prompts, params)
    assert sum(round.preempted for round in crowded.rounds) > 0
    assert [r.prompt_logprobs for r in results] == [Rig().generate([p], params)[0].prompt_logprobs for p in prompts]
    assert [len(result.prompt_logprobs) for result in results] == [60, 60, 1]
    roomy = Rig()
    roomy.generate([[1] * 300], params)
    assert roomy.target.passes[:3] == [128, 128, 44]
