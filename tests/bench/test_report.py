"""A benchmark claims no more than it measured."""

import json

import pytest

from examples.margin_planner import MarginPlanner


class CrashingPlanner(MarginPlanner):
    """It gets through the speculator's own warm-up, whose failure would end the start."""

    calls = 0

    def plan(self, speculation, budget):
        self.calls += 1
        if self.calls > 6:
            raise RuntimeError("a slip")
        return super().plan(speculation, budget)


@pytest.mark.fallback
def test_a_planner_that_crashes_marks_its_row(saguaro, target, draft):
    variant = f"mode=ssd,fan_out={__name__}:CrashingPlanner"
    flags = ["--draft", draft, "--modes", "ar", "--variant", variant, "--num-prompts", 1, "--lookahead", 3]
    code, shown, errors = saguaro("bench", target, *flags, "--cache-budget", 8, "--max-tokens", 60, "--json")
    [[sound, crashed]] = json.loads(shown)["tables"].values()
    assert (code, sound["error"], crashed["hit_rate"]) == (1, None, None)
    assert f"the figures of {variant} do not hold: {crashed['error']}" in errors


@pytest.mark.parametrize(
    ("prompts", "at_once", "spread"), [(1, 1, None), (2, 2, None), (2, 1, "range"), (6, 1, "95% interval")]
)
def test_an_interval_needs_enough_runs(saguaro, target, prompts, at_once, spread):
    command = ["bench", target, "--num-prompts", prompts, "--concurrency", at_once, "--max-tokens", 2]
    [[row]] = json.loads(saguaro(*command, "--json")[1])["tables"].values()
    assert (row["against"]["ar"], row["spread"]) == ([1, 1, 1] if spread else [1, None, None], spread)
    assert ("(1.00-1.00)" in saguaro(*command)[1]) == bool(spread)
