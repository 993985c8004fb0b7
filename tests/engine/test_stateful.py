"""Requests come and go in pools that are too small, while the speculator fails and repeats itself."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from saguaro import SamplingParams
from saguaro.kv.pages import HybridConfig
from saguaro.launch.drafting import PLANNERS
from tests.rig import Rig, solo

ROWS = 32
# The speculator is broken on purpose here.
pytestmark = pytest.mark.fallback


class Traffic(RuleBasedStateMachine):
    rig = None

    @initialize(
        planner=st.sampled_from(list(PLANNERS)),
        backup=st.sampled_from(["auto", "draft", "ngram", "random", "none"]),
        draft_pages=st.sampled_from([3, 20, 200]),
        adaptive=st.booleans(),
        nodes=st.sampled_from([None, 4, 15, 40]),
        in_turns=st.sampled_from([False, False, True]),
        affordable=st.sampled_from([1.0, 0.3, 0.0]),
        hybrid=st.none()
        | st.builds(
            HybridConfig,
            window=st.sampled_from([0, 1, 4, 10]),
            is_recurrent=st.booleans(),
            state_slots=st.integers(1, 5),
            resume_points=st.sampled_from([0, 1, 2, 3, 12]),
            pass_rows=st.just(ROWS),
            scratch_tokens=st.sampled_from([6, 60]),
        ),
    )
    def start(self, **options):
        self.rig = Rig(pages=20, rows=ROWS, lookahead=6, **options)
        self.requests = []

    @rule(
        shared=st.sampled_from([0, 9, 40]),
        own=st.lists(st.integers(0, 5), min_size=1, max_size=6),
        params=st.builds(
            SamplingParams,
            max_tokens=st.integers(1, 30),
            seed=st.integers(0, 3),
            temperature=st.sampled_from([0, 1]),
            frequency_penalty=st.sampled_from([0, 0.2]),
            lookahead=st.sampled_from([None, 0, 2]),
            n=st.integers(1, 3),
        ),
    )
    def admit(self, shared, own, params):
        self.requests.append(self.rig.add([1] * shared + own, params))

    @rule(rounds=st.integers(1, 8))
    def run(self, rounds):
        for _ in range(rounds):
            self.rig.engine.step()

    @rule(index=st.integers(0, 50))
    def abort(self, index):
        if self.requests:
            self.rig.engine.abort(self.requests[index % len(self.requests)].sequences[0])

    @rule(fault=st.sampled_from(["dead", "paused"]))
    def break_the_speculator(self, fault):
        if self.rig.link:
            setattr(self.rig.link, fault, True)

    @invariant()
    def speculative_rows_count_against_the_budget(self):
        assert max(self.rig.target.passes + self.rig.draft.passes, default=0) <= ROWS

    def teardown(self):
        if self.rig is None:
            return
        for _ in range(5000):
            if self.rig.engine.is_busy:
                self.rig.engine.step()
        self.rig.assert_all_free()
        for request in self.requests:
            first = request.sequences[0]
            expected = solo(first.prompt, first.params)
            assert first.output == (expected[: len(first.output)] if first.finish_reason == "abort" else expected)
            assert request.is_finished


@pytest.mark.parametrize("examples", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_traffic(examples):
    run_state_machine_as_test(Traffic, settings=settings(max_examples=examples, stateful_step_count=30))
