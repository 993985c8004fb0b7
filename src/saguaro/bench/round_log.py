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
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.messages import Accuracy
from saguaro.text.files import read_text
from saguaro.writing import Journal

VERSION = 3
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


class _StoredLine(msgspec.Struct):
    """A line of any version."""

    version: int
    engine: object = None
    round: dict[str, object] = {}


def _upgraded(line: _StoredLine) -> _StoredLine:
    """Version 3 gathered the counts of right choices. The fields that version 2 added have defaults that suit 1."""
    if line.version < 3:
        counts = line.round.keys() & set(Accuracy.__struct_fields__)
        line.round["accuracy"] = {name: line.round.pop(name) for name in counts}
    return line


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
        if round.only_decoded:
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
    def accuracy(self) -> Accuracy:
        return sum((round.accuracy for round in self.rounds), Accuracy())

    @property
    def has_late_choices(self) -> bool:
        return self.accuracy.right_when_redone > 0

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
        # drafts partly on late states. For those the engine counts the right choices itself.
        accuracy = self.accuracy
        if source.tree_nodes or self.has_late_choices:
            right, tested = accuracy.right, accuracy.tested
        else:
            primary = [one for round in self.rounds for one in round.sequences if not one.from_backup]
            right = sum(one.accepted for one in primary)
            tested = right + sum(one.accepted < one.drafted for one in primary)
        hit_rate = fmean(self.hits or [0.0])
        rates = Rates(right / max(1, tested), hit_rate, source.tree_config.nodes, max(1, source.budget))
        if not self.has_late_choices:
            return rates
        return replace(rates, late_share=min(1.0, accuracy.right_when_late / accuracy.right_when_redone))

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
            stored = msgspec.json.decode(text, type=_StoredLine)
            if not 1 <= stored.version <= VERSION:
                raise OptionError(
                    f"{path} is a round log of version {stored.version}; this release reads up to {VERSION}"
                )
            line = msgspec.convert(_upgraded(stored), _Line, from_attributes=True)
        except msgspec.DecodeError as error:
            raise OptionError(f"{path}, line {number}: not a round from bench --round-log: {error}") from None
        if not _is_possible(line.engine, line.round):
            raise OptionError(f"{path}, line {number}: this round has an impossible time or count")
        recordings[line.engine].observe(line.round)
    return {source: recording for source, recording in recordings.items() if recording.rounds}


def _is_possible(source: Source, round: Round) -> bool:
    counts = [source.lookahead, source.budget, source.tree_nodes, round.prefill_rows, round.budget]
    counts += [step.rows - 1 for step in round.draft_steps]
    counts += [count for one in round.sequences for count in (one.accepted, one.drafted - one.accepted)]
    return (
        source.mode in ("ar", "sd", "ssd")
        and (source.mode == "ar" or source.lookahead > 0)
        and all(0 <= count < 1e9 for count in counts)
        and round.accuracy.is_possible
        and round.start_s <= round.asked_s <= round.proposed_s < round.verified_s <= round.end_s
        and all(step.seconds >= 0 for step in round.draft_steps)
    )
