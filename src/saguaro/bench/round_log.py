"""A benchmark's rounds as JSON Lines, and the latencies and rates that they show."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import msgspec

from saguaro.errors import OptionError
from saguaro.policy.estimates import Estimates
from saguaro.policy.forecast import Costs, Rates, SpeculationConfig
from saguaro.request import MAX_LOOKAHEAD
from saguaro.rounds import Round
from saguaro.text.prompt_file import read_text
from saguaro.theory.trees import TreeConfig
from saguaro.writing import Journal

# Version 2 added fields. Their defaults are what version 1 meant, or all that can be said of it.
VERSION = 2
_OPENING = re.compile(rb'\{"version":\d+,"engine":\{"name":')


class Source(msgspec.Struct, frozen=True):
    """The engine that ran a round."""

    name: str
    mode: str
    target: str  # the target's hardware
    lookahead: int
    budget: int
    tree_nodes: int = 0  # 0 for a chain
    interruptible: bool = True

    @property
    def tree_config(self) -> TreeConfig:
        return TreeConfig.tree(self.tree_nodes, self.lookahead) if self.tree_nodes else TreeConfig.chain(self.lookahead)


class _Line(msgspec.Struct):
    version: int
    engine: Source
    round: Round


class _Versioned(msgspec.Struct):
    version: int


def open_round_log(path: Path) -> Journal:
    return Journal(path, "round log", _OPENING)


@dataclass(frozen=True)
class RoundLog:
    journal: Journal
    source: Source

    def observe(self, round: Round) -> None:
        self.journal.write(msgspec.json.encode(_Line(VERSION, self.source, round)).decode() + "\n")


@dataclass
class Recording:
    """The rounds that only decoded, on the target's own cores. Others would distort the times."""

    rounds: list[Round] = field(default_factory=list)

    def observe(self, round: Round) -> None:
        if round.sequences and not round.prefill_rows and not round.had_spare_cores:
            self.rounds.append(round)

    def at_batch(self, batch: int) -> "Recording":
        return Recording([round for round in self.rounds if len(round.sequences) == batch])

    @property
    def tokens_per_second(self) -> float:
        return sum(round.tokens for round in self.rounds) / sum(round.end_s - round.start_s for round in self.rounds)

    @property
    def has_drafts(self) -> bool:
        return any(one.drafted for round in self.rounds for one in round.sequences)

    @property
    def has_late_choices(self) -> bool:
        return any(round.right_when_redone for round in self.rounds)

    @property
    def hits(self) -> list[bool]:
        return [one.hit for round in self.rounds for one in round.sequences if one.hit is not None]

    def costs(self) -> Costs:
        """As the running engine would estimate them."""
        estimates = Estimates(memory=len(self.rounds) * (MAX_LOOKAHEAD + 2))
        for round in self.rounds:
            estimates.observe(round)
        costs = estimates.refit()
        assert costs is not None
        return costs

    def rates(self, source: Source) -> Rates:
        """The rates that these rounds show. The hit rate is 0 if nothing was drafted ahead."""
        # A chain's acceptance follows from its accepted tokens. That of a tree does not, nor that of a head, which
        # drafts partly on late states. For those the engine counts the right guesses itself.
        if source.tree_nodes or self.has_late_choices:
            right = sum(round.right for round in self.rounds)
            tested = sum(round.tested for round in self.rounds)
        else:
            primary = [one for round in self.rounds for one in round.sequences if not one.from_backup]
            right = sum(one.accepted for one in primary)
            tested = right + sum(one.accepted < one.drafted for one in primary)
        hit_rate = fmean(self.hits or [0.0])
        rates = Rates(right / max(1, tested), hit_rate, source.tree_config.nodes, max(1, source.budget))
        if not self.has_late_choices:
            return rates
        late = sum(round.right_when_late for round in self.rounds)
        redone = sum(round.right_when_redone for round in self.rounds)
        return replace(rates, late_share=min(1.0, late / redone))

    def config(self, source: Source) -> SpeculationConfig:
        """What the engine did in these rounds, which are of one batch size."""
        tree_config = source.tree_config
        batch = len(self.rounds[0].sequences)
        in_turns = SpeculationConfig(source.mode, batch, tree_config.depth, tree_config.nodes, tree_config.width)
        if source.mode != "ssd":
            return in_turns
        misses = [one for round in self.rounds for one in round.sequences if one.hit is False]
        from_backup = sum(one.from_backup for one in misses)
        backup = "ngram" if 2 * from_backup > len(misses) else "draft"
        ahead = in_turns._replace(
            budget=source.budget, ahead_width=tree_config.width, interruptible=source.interruptible
        )
        return ahead._replace(backup=backup, backup_steps=tree_config.depth, reads_states=self.has_late_choices)


def read_round_log(path: Path) -> dict[Source, Recording]:
    recordings: dict[Source, Recording] = defaultdict(Recording)
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) not in (1, VERSION):
                raise OptionError(f"{path} is a round log of version {version}; this release reads 1 and {VERSION}")
            line = msgspec.json.decode(text, type=_Line)
        except msgspec.DecodeError as error:
            raise OptionError(f"{path}, line {number}: not a round from bench --round-log: {error}") from None
        if not _is_possible(line.engine, line.round):
            raise OptionError(f"{path}, line {number}: this round has an impossible time or count")
        recordings[line.engine].observe(line.round)
    return {source: recording for source, recording in recordings.items() if recording.rounds}


def _is_possible(source: Source, round: Round) -> bool:
    counts = [source.lookahead, source.budget, source.tree_nodes, round.prefill_rows, round.budget]
    counts += [round.right, round.tested - round.right, round.right_when_late, round.right_when_redone]
    counts += [step.rows - 1 for step in round.draft_steps]
    counts += [count for one in round.sequences for count in (one.accepted, one.drafted - one.accepted)]
    return (
        source.mode in ("ar", "sd", "ssd")
        and (source.mode == "ar" or source.lookahead > 0)
        and all(0 <= count < 1e9 for count in counts)
        and round.start_s <= round.asked_s <= round.proposed_s < round.verified_s <= round.end_s
        and all(step.seconds >= 0 for step in round.draft_steps)
    )
