"""This engine's speed, from latencies and rates. `saguaro plan` prints it, and the running engine steers by it.

It is Theorem 7 with what the engine adds: a pass costs more with more rows, a proposal may be a tree,
and drafting ahead is interrupted when the outcome arrives. For chains, where rows are free and the
draft fits inside a verification, the two agree.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from saguaro.speculation.config import USUAL_ACCEPTANCE
from saguaro.theory.curves import Curve
from saguaro.theory.trees import POWER, Numbers, miss_share, tree_tokens

# What a head keeps of its acceptance on late states, where that has not been measured.
USUAL_LATE_SHARE = 0.8
# A step that only picks tokens from a block, likewise.
USUAL_PICK_S = Curve({1: 0.0003, 256: 0.001})
# An n-gram backup mostly finds no match. Its proposals count as chains of this length.
_NGRAM_LENGTH = 2
# Now and then a verification is short, or the draft slow, by several times the usual jitter, and the verifier
# then waits. These are the shares of two kinds of round, and how many jitters each lies from the mean.
_VERIFICATIONS = ((0.2, -4.0), (0.8, 1.0))


@dataclass(frozen=True)
class Costs:
    verify_s: Curve
    draft_s: Curve  # one step
    overhead_s: Curve = field(default_factory=lambda: Curve({1: 0.0}))  # of a round outside both, by batch size
    jitter: float = 0.0  # the share by which a verification is usually shorter or longer
    pick_s: Curve | None = None  # for a drafter of blocks, whose steps after a branch's first run no model

    def steps_s(self, steps: Numbers, first_rows: Numbers, later_rows: Numbers, done: Numbers = 0) -> Numbers:
        """The time of that many draft steps, for branches that have had `done` already."""
        first = np.where(done == 0, np.minimum(1, steps), 0)
        return first * self.draft_s(first_rows) + (steps - first) * self.later_step_s(later_rows)

    def later_step_s(self, rows: Numbers) -> Numbers:
        return (self.pick_s or self.draft_s)(rows)


@dataclass(frozen=True)
class Rates:
    """The defaults are those of a small sibling, and are all that the engine assumes before it has drafted."""

    acceptance: float = USUAL_ACCEPTANCE  # of the draft's first choice
    hit_rate: float = 0.87  # after a chain of this lookahead, at this budget
    lookahead: int = 5
    budget: int = 18
    power: float = POWER
    ngram_acceptance: float = 0.2
    late_share: float = 1.0  # of its acceptance, that a head keeps when it drafts ahead of the target's states

    def hit_rate_at(self, nodes: Numbers, budget: Numbers) -> Numbers:
        scale = (1 - self.hit_rate) / miss_share(self.lookahead, self.budget)
        return np.maximum(0, 1 - scale * miss_share(nodes, budget))


class SpeculationConfig(NamedTuple):
    """One way to run. The numbers may be arrays, to weigh many ways at once."""

    mode: str
    batch: int = 1
    lookahead: Numbers = 0
    tree_nodes: Numbers = 0
    width: Numbers = 1  # rows in a draft step, for each proposal
    budget: Numbers = 0
    ahead_width: Numbers = 1  # the same for each cached outcome
    backup: str = ""  # draft, ngram or none
    backup_steps: Numbers = 0  # that a miss waits for, if the draft is the backup
    interruptible: bool = True
    reads_states: bool = False  # the drafter is a head


class RoundKind(NamedTuple):
    """A sequence's round after a hit, or after a miss."""

    nodes: Numbers
    tokens: Numbers
    hit_rate: Numbers


def round_kinds(config: SpeculationConfig, rates: Rates) -> tuple[RoundKind, RoundKind]:
    def kind(nodes: Numbers, depth: Numbers, acceptance: float) -> RoundKind:
        return RoundKind(nodes, tree_tokens(acceptance, nodes, depth), rates.hit_rate_at(nodes, config.budget))

    hit = kind(config.tree_nodes, config.lookahead, rates.acceptance * (rates.late_share if config.reads_states else 1))
    if config.backup == "draft":
        share = config.backup_steps / config.lookahead
        return hit, kind(share * config.tree_nodes, config.backup_steps, rates.acceptance)
    length = np.minimum(config.lookahead, _NGRAM_LENGTH if config.backup == "ngram" else 0)
    return hit, kind(length, length, rates.ngram_acceptance)


def tokens_per_second(config: SpeculationConfig, costs: Costs, rates: Rates) -> Numbers:
    """The speed of the whole batch."""
    batch = config.batch
    if config.mode != "ssd":
        verify_s = costs.verify_s(batch * (config.tree_nodes + 1))
        round_s = verify_s + _drafting_s(config, costs, config.lookahead, batch) + costs.overhead_s(batch)
        return batch * tree_tokens(rates.acceptance, config.tree_nodes, config.lookahead) / round_s
    hit, miss = round_kinds(config, rates)
    # A hit leads to the first kind of round and a miss to the second: a Markov chain with two states.
    hits = miss.hit_rate / np.maximum(1e-9, 1 + miss.hit_rate - hit.hit_rate)
    tokens = batch * (hits * hit.tokens + (1 - hits) * miss.tokens)
    all_hit = hits**batch
    missed = batch * (1 - hits) / np.maximum(1e-9, 1 - all_hit)  # in a round that has any misses

    # Average over rounds with and without a miss, and over short and usual verifications.
    round_s = costs.overhead_s(batch)
    steps_done = 0
    for prob, count in ((all_hit, 0), (1 - all_hit, missed)):
        nodes = (batch - count) * hit.nodes + count * miss.nodes
        for share, jitters in _VERIFICATIONS:
            verify_s = max(0.1, 1 + jitters * costs.jitter) * costs.verify_s(batch + nodes)
            busy_s, done = _drafting_ahead(config, costs, nodes, verify_s)
            round_s = round_s + prob * share * busy_s
            steps_done = steps_done + prob * share * done
    round_s = round_s + all_hit * _finishing_s(config, costs, steps_done, 0)
    return tokens / (round_s + (1 - all_hit) * _finishing_s(config, costs, steps_done, missed))


def _drafting_s(config: SpeculationConfig, costs: Costs, steps: Numbers, proposals: Numbers) -> Numbers:
    """Proposals from scratch. The first step has only their roots to expand."""
    return costs.steps_s(steps, proposals, proposals * config.width)


def _drafting_ahead(
    config: SpeculationConfig, costs: Costs, nodes: Numbers, verify_s: Numbers
) -> tuple[Numbers, Numbers]:
    """How long it is until the speculator reads the outcome, and how many steps its branches have had by then."""
    # It first scores the leaves: one in a chain, and about half of what a tree has beyond a chain.
    leaves = config.batch + np.maximum(0, nodes - config.batch * config.lookahead) / 2
    scoring_s = costs.draft_s(leaves)
    if config.reads_states:  # a head goes through the whole proposal again, on the target's states
        scoring_s = _drafting_s(config, costs, config.lookahead + 1, config.batch)
    branches = config.batch * config.budget
    first_s = costs.draft_s(branches)
    later_s = costs.later_step_s(branches * config.ahead_width)
    done = config.lookahead
    if config.interruptible:
        started = 1 + np.maximum(0, np.ceil((verify_s - scoring_s - first_s) / later_s))
        done = np.minimum(done, np.where(verify_s > scoring_s, started, 0))
    drafting_s = scoring_s + np.minimum(1, done) * first_s + np.maximum(0, done - 1) * later_s
    return np.maximum(verify_s, drafting_s), done


def _finishing_s(config: SpeculationConfig, costs: Costs, done: Numbers, missed: Numbers) -> Numbers:
    """The time for which the verifier waits once the outcome has come, in a round with that many misses.

    The hits still lack their last steps. If the draft is the backup, the misses run beside them and then go on alone.
    """
    lacking = config.lookahead - done
    hit = config.batch - missed
    steps: Numbers = 0
    if config.backup == "draft":
        steps = np.where(missed > 0, config.backup_steps, 0)
    together = np.minimum(lacking, steps)
    hit_rows, all_rows = hit * config.width, config.batch * config.width
    hits_alone = np.where(hit > 1e-6, costs.steps_s(lacking - together, hit_rows, hit_rows, done + together), 0)
    misses_alone = _drafting_s(config, costs, steps, missed) - _drafting_s(config, costs, together, missed)
    return costs.steps_s(together, all_rows, all_rows) + hits_alone + misses_alone
