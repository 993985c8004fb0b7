import itertools
import math
import random
import subprocess
import sys

import pytest

from benchmarks.paper.formulas import critical_batch_size, long_run_hit_rate, sd_speedup, ssd_speedup, tokens_per_round
from saguaro.policy.forecast import Costs, Rates, SpeculationConfig, round_kinds, tokens_per_second
from saguaro.policy.search import AUTOMATIC, best_config
from saguaro.speculation.config import SearchSpace, TreeConfig
from saguaro.theory.curves import Curve
from saguaro.theory.fan_out import geometric_fan_out, geometric_shares, length_probabilities
from saguaro.theory.trees import tree_tokens
from tests.theory.simulation import RoundKind, Simulation

GPU = Costs(Curve({1: 1.0}), Curve({1: 0.15}))
CPU = Costs(Curve({1: 0.13, 4: 0.17, 8: 0.29}), Curve({1: 0.006, 8: 0.016}), Curve({1: 0.001}))
RATES = Rates(0.75, 0.88, 5, 18)


def chain(batch, lookahead, budget, backup, interruptible=True):
    return SpeculationConfig("ssd", batch, lookahead, lookahead, 1, budget, 1, backup, lookahead, interruptible)


def tokens(kind):
    return tokens_per_round(kind.acceptance, kind.length)


@pytest.mark.parametrize(("acceptance", "power"), list(itertools.product([0.2, 0.6, 0.9], [0.3, 0.5, 1.5])))
@pytest.mark.parametrize(("lookahead", "budget"), [(1, 7), (2, 3), (3, 8), (3, 14)])
def test_geometric_fan_out_is_the_brute_force_optimum(lookahead, budget, acceptance, power):
    def misses(counts):
        return sum(p * f**-power for p, f in zip(length_probabilities(acceptance, lookahead), counts, strict=True))

    splits = [c for c in itertools.product(range(1, budget + 1), repeat=lookahead + 1) if sum(c) == budget]
    assert misses(geometric_fan_out(budget, lookahead, acceptance, power)) == pytest.approx(min(map(misses, splits)))
    assert misses(geometric_shares(budget, lookahead, acceptance, power)) <= min(map(misses, splits)) + 1e-12


def test_whole_numbers_approach_the_theorem():
    first = geometric_shares(2000, 3, 0.7, 0.5)[0]
    theorem = [first * 0.7 ** (k / 1.5) for k in range(3)] + [first * 0.7 ** (3 / 1.5) * 0.3 ** (-1 / 1.5)]
    assert geometric_fan_out(2000, 3, 0.7, 0.5) == pytest.approx(theorem, abs=1)


@pytest.mark.parametrize("batch", [1, 4, 16])
@pytest.mark.parametrize("backup", ["draft", "ngram"])
def test_theorem_7_agrees_with_the_simulation(backup, batch):
    hit = RoundKind(5, 0.75, 0.9)
    miss, backup_time = (hit, 0.75) if backup == "draft" else (RoundKind(5, 0.2, 0.6), 0)
    hits = long_run_hit_rate(hit.hit_rate, miss.hit_rate)
    simulated = Simulation(chain(batch, 5, 18, backup), GPU, hit, miss).tokens_per_second(20_000 // batch)
    assert simulated / batch == pytest.approx(
        ssd_speedup(hits, tokens(hit), tokens(miss), 0.75, backup_time, batch), 0.03
    )


@pytest.mark.parametrize("costs", [GPU, CPU, Costs(Curve({1: 1.0}), Curve({1: 0.4}))])
@pytest.mark.parametrize(("batch", "backup"), list(itertools.product([1, 4], ["draft", "ngram", "none"])))
@pytest.mark.parametrize("interruptible", [True, False])
def test_the_forecast_agrees_with_the_simulation(costs, batch, backup, interruptible):
    config = chain(batch, 4, 16, backup, interruptible)
    rates = (RATES.acceptance, RATES.acceptance if backup == "draft" else RATES.ngram_acceptance)
    kinds = [RoundKind(int(k.nodes), a, k.hit_rate) for k, a in zip(round_kinds(config, RATES), rates, strict=True)]
    simulated = Simulation(config, costs, *kinds).tokens_per_second(20_000 // batch)
    assert simulated == pytest.approx(tokens_per_second(config, costs, RATES), rel=0.03)


def test_the_forecast_reduces_to_the_papers_formulas():
    each = tokens_per_round(0.75, 5)
    assert tokens_per_second(SpeculationConfig("sd", 1, 5, 5), GPU, RATES) == pytest.approx(sd_speedup(each, 0.75))
    ours = tokens_per_second(chain(3, 5, 18, "draft"), GPU, RATES)
    assert ours == pytest.approx(3 * ssd_speedup(0.88, each, each, 0.75, 0.75, batch=3))


@pytest.mark.parametrize(("nodes", "depth", "measured"), [(5, 5, 3.53), (7, 4, 3.68), (15, 5, 4.44), (63, 6, 5.67)])
def test_a_trees_tokens_follow_those_of_the_real_pair(nodes, depth, measured):
    assert tree_tokens(0.78, nodes, depth) == pytest.approx(measured, rel=0.04)


def test_dear_rows_get_a_chain_and_cheap_ones_a_tree():
    def best(row_s):
        return best_config(SearchSpace("sd"), AUTOMATIC, 1, Costs(Curve({1: 1, 2: 1 + row_s}), Curve({1: 0.05})), RATES)

    assert best(0.3).tree_nodes == best(0.3).lookahead
    assert best(0.002).tree_nodes > 5 * best(0.002).lookahead


@pytest.mark.parametrize(("verify_s", "backup"), [(0.018, "ngram"), (1.0, "draft")])
def test_a_large_batch_waits_for_the_draft_only_if_that_is_quick(verify_s, backup):
    costs = Costs(Curve({1: verify_s}), Curve({1: 0.0027}))
    assert best_config(SearchSpace("ssd", budget=18), TreeConfig.chain(5), 16, costs, RATES).backup == backup


@pytest.mark.parametrize(("step", "backup_hits"), [(0.15, 0.85), (0.05, 0.8), (0.08, 0.35)])
def test_the_critical_batch_size_agrees_with_the_simulation(step, backup_hits):
    hit, miss, costs = RoundKind(5, 0.8, 0.85), RoundKind(5, 0.0, backup_hits), Costs(Curve({1: 1}), Curve({1: step}))

    def speed(batch, backup, kind):
        return Simulation(chain(batch, 5, 18, backup), costs, hit, kind).tokens_per_second(40_000 // batch)

    crossing = next(batch for batch in range(1, 30) if speed(batch, "ngram", miss) > speed(batch, "draft", hit))
    hits = long_run_hit_rate(0.85, backup_hits)
    critical = critical_batch_size(0.85, 5 * step, tokens(hit), hits * tokens(hit) + (1 - hits) * tokens(miss))
    assert abs(crossing - math.ceil(critical)) <= 1


@pytest.mark.parametrize("step", [0.03, 0.05])
def test_the_policy_changes_the_backup_at_the_critical_batch_size(step):
    costs, fast = Costs(Curve({1: 1}), Curve({1: step})), chain(1, 5, 18, "ngram")
    hit, miss = round_kinds(fast, RATES)
    hits = long_run_hit_rate(hit.hit_rate, miss.hit_rate)
    critical = critical_batch_size(hit.hit_rate, 5 * step, hit.tokens, hits * hit.tokens + (1 - hits) * miss.tokens)
    allowed = SearchSpace("ssd", budget=18)
    backups = [best_config(allowed, TreeConfig.chain(5), batch, costs, RATES).backup for batch in range(1, 9)]
    assert backups == ["draft" if batch < critical else "ngram" for batch in range(1, 9)]
    assert set(backups) == {"draft", "ngram"}


def test_a_quick_draft_is_always_the_better_backup():
    assert critical_batch_size(0.85, 0.05, 3.5, 3.1) == math.inf


def test_plan_runs_without_torch():
    flags = ["plan", "--verify-ms", "18", "--draft-ms", "2.7", "--acceptance", "0.75", "--batch", "1"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "saguaro", *flags], capture_output=True, text=True)
    assert " torch\n" not in done.stderr
    speeds = [float(line.split()[-1]) for line in done.stdout.splitlines()[-3:]]
    assert speeds[0] == 55.6 < speeds[1] < speeds[2]


@pytest.mark.parametrize("stretch", [0.6, 1, 1.6])
def test_a_probed_curve_is_stretched_to_where_the_rounds_turn(stretch):
    probed, rng = Curve({1: 1, 8: 1, 16: 2, 32: 4}), random.Random(0)
    sizes = [rng.randint(2, 14) for _ in range(100)]
    # The machine slows down by half meanwhile.
    samples = [(n, probed(n / stretch) * (1 + i / 200) * rng.uniform(0.97, 1.03)) for i, n in enumerate(sizes)]
    assert probed.stretched_to(samples)(20) == pytest.approx(probed(20 / stretch), rel=0.1)
