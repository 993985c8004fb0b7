"""No request holds up another, however many sequences it has and however long its prompt is."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import pytest

from saguaro import SamplingParams
from saguaro.engine.briefing import MAX_ENTRIES
from saguaro.engine.pass_size import PassSize
from saguaro.engine.scheduler import MAX_OVERTAKERS
from saguaro.engine.sequence import Client, Sequence
from saguaro.kv.pages import HybridConfig
from tests.rig import Rig, solo

LONG = SamplingParams(max_tokens=60, seed=1, ignore_eos=True)
ONE = replace(LONG, max_tokens=1)


def run(rig, rounds):
    for _ in range(rounds):
        rig.engine.step()


def rounds_until_finished(rig, request, each_round=lambda: None):
    for rounds in range(500):
        if request.is_finished:
            return rounds
        each_round()
        rig.engine.step()
    pytest.fail("the request starves")


@pytest.mark.parametrize(
    "short_of",
    [{"sequences": 4}, {"pages": 12}, {"hybrid": HybridConfig(4, True, 4, 2, 256, 60)}],
    ids=["seats", "pages", "states"],
)
def test_one_token_is_answered_at_once_behind_128_samples(short_of):
    rig, params = Rig(**short_of), replace(LONG, n=128, max_tokens=12)
    many = rig.add([1, 2], params)
    run(rig, 1)
    assert rounds_until_finished(rig, rig.add([3] * 9, ONE)) <= 2
    assert any(round.preempted for round in rig.rounds)
    for sequence in many.sequences[8:]:
        rig.engine.abort(sequence)
    rounds_until_finished(rig, many)
    undisturbed = Rig(lookahead=0).generate([[1, 2]], replace(params, n=8))[0]
    assert many.result().outputs[:8] == undisturbed.outputs
    rig.assert_all_free()


def test_the_prompts_of_one_owner_share_its_seats():
    rig, client = Rig(sequences=6, lookahead=0), Client()
    for index in range(20):
        [sequence] = rig.input_processor.request([index % 6], LONG).sequences
        sequence.client = client
        rig.engine.add(sequence)
    run(rig, 2)
    rig.add([1], replace(LONG, n=20))
    run(rig, 10)
    assert [sequence.client is client for sequence in rig.engine.scheduler.running] == [True] * 3 + [False] * 3
    assert sum(round.preempted for round in rig.rounds) == 3


def test_owners_take_turns_at_a_single_seat():
    rig = Rig(sequences=1, lookahead=0)
    rig.add([1], replace(ONE, n=128))
    assert rounds_until_finished(rig, rig.add([2], ONE)) == 2


def test_proposals_share_rows_by_owner():
    rig = Rig(rows=24, sequences=12, lookahead=6, blur=0, in_turns=True)
    rig.add([1], replace(LONG, n=11))
    [single] = rig.add([2], LONG).sequences
    run(rig, 4)
    assert [one.drafted for one in rig.rounds[-1].sequences if one.sequence == single.number] == [6]


def test_a_short_request_passes_a_long_prompt_and_keeps_moving():
    rig = Rig(lookahead=0, rows=64)
    long = rig.add([2] * 1000, ONE)
    run(rig, 2)
    short = rig.add([1] * 20, replace(LONG, max_tokens=5))
    assert rounds_until_finished(rig, short) == 5
    run(rig, 1)
    assert [round.prefill_rows for round in rig.rounds] == [64, 64, 32, 31, 31, 31, 31, 64]
    rounds_until_finished(rig, long)
    assert long.sequences[0].output == solo([2] * 1000, ONE)


def test_short_prompts_without_end_do_not_starve_a_long_one():
    rig = Rig(lookahead=0, rows=32)
    long = rig.add([2] * 200, replace(ONE, prompt_logprobs=0))
    rounds = rounds_until_finished(rig, long, lambda: rig.add([1] * 32, replace(ONE, prompt_logprobs=0)))
    assert rounds <= 200 // 4


def test_small_requests_pass_one_that_waits_for_pages_but_not_for_ever():
    rig, small = Rig(lookahead=0, pages=30), replace(LONG, max_tokens=4)
    rig.add([1] * 8, small)
    large, others = rig.add([2] * 116, ONE), []
    rounds = rounds_until_finished(rig, large, lambda: others.append(rig.add([3] * 3, small)))
    assert sum(other.is_finished for other in others) == MAX_OVERTAKERS
    assert rounds <= MAX_OVERTAKERS + 5


def test_rounds_and_aborts_do_not_look_through_the_queue(monkeypatch):
    def looks(waiting):
        rig = Rig(lookahead=0, sequences=4)
        requests = [rig.add([1], LONG) for _ in range(waiting)]
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(Sequence, "__eq__", lambda one, other: seen.append(1) or one is other)
            patch.setattr(Client, "__hash__", lambda client: seen.append(1) or object.__hash__(client))
            run(rig, 3)
            for request in requests[-20:]:
                rig.engine.scheduler.remove(request.sequences[0])
        return len(seen)

    assert looks(100) == looks(1000)


def test_slow_passes_get_fewer_rows():
    size = PassSize(64, 256)
    sizes = [size.rows]
    for rows, seconds in [(64, 0.01), (256, 1.0), (3, 0.2), (128, 9.0)]:
        size.observe(SimpleNamespace(prefill_rows=rows, rows=rows, verify_s=seconds))
        sizes.append(size.rows)
    assert sizes == [64, 256, 128, 128, 64]
    assert [size.rows_for(unread) for unread in (70, 90)] == [70, 64]


def test_samples_that_wait_share_their_prompt_and_their_options():
    rig, vocab = Rig(lookahead=0), 3000
    input_processor = replace(rig.input_processor, vocab=vocab)
    params = replace(LONG, logit_bias=dict.fromkeys(range(vocab), 1), stop_token_ids=range(vocab), presence_penalty=1)

    def peak_bytes(samples):
        tracemalloc.start()
        input_processor.request(range(vocab), replace(params, n=samples))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(128) < 2 * peak_bytes(1)


def test_the_speculator_hears_of_heavy_samples_a_few_at_a_time(monkeypatch):
    rig, opened = Rig(), []
    heavy = rig.input_processor.request([1], replace(LONG, n=3))
    for sequence in heavy.sequences:
        sequence.sampler.sampling_params.logit_bias.update(dict.fromkeys(range(6, MAX_ENTRIES), 0.0))
        rig.engine.add(sequence)
    rig.add([2], LONG)
    tell = rig.engine.speculator.open
    monkeypatch.setattr(rig.engine.speculator, "open", lambda message: opened.append(len(rig.rounds)) or tell(message))
    rounds_until_finished(rig, heavy)
    assert opened == [0, 0, 1, 2]
    assert heavy.sequences[0].output == solo([1], LONG)
