"""A benchmark's rounds as JSON Lines, and the latencies and rates that they show."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import TextIO

import msgspec

from saguaro.engine.record import Round
from saguaro.errors import OptionError
from saguaro.text.prompt_file import read_text
from saguaro.theory.estimates import Curve
from saguaro.theory.forecast import Costs, Rates

VERSION = 1


class Source(msgspec.Struct, frozen=True):
    """The engine that ran a round."""

    name: str
    mode: str
    target: str  # the target's hardware
    lookahead: int
    budget: int


class _Line(msgspec.Struct):
    version: int
    engine: Source
    round: Round


class _Versioned(msgspec.Struct):
    version: int


@dataclass(frozen=True)
class RoundLog:
    file: TextIO
    source: Source

    def observe(self, round: Round) -> None:
        print(msgspec.json.encode(_Line(VERSION, self.source, round)).decode(), file=self.file, flush=True)


@dataclass
class Recording:
    """Rounds of decoding alone."""

    rounds: list[Round] = field(default_factory=list)

    def observe(self, round: Round) -> None:
        if round.sequences and not round.prefill_rows:
            self.rounds.append(round)

    def at_batch(self, batch: int) -> "Recording":
        return Recording([round for round in self.rounds if len(round.sequences) == batch])

    @property
    def tokens_per_second(self) -> float:
        return sum(round.tokens for round in self.rounds) / sum(round.end_s - round.start_s for round in self.rounds)

    def costs(self) -> Costs:
        passes = [(round.rows, round.verified_s - round.proposed_s) for round in self.rounds]
        steps = [step for round in self.rounds for step in round.draft_steps if step.kind not in ("backup", "prefill")]
        outside = [(round.asked_s - round.start_s) + (round.end_s - round.verified_s) for round in self.rounds]
        drafts = [(step.rows, step.end_s - step.start_s) for step in steps] or [(1, 0.0)]
        return Costs(_curve(passes), _curve(drafts), median(outside))

    def rates(self, lookahead: int, budget: int) -> Rates:
        """Its hit rate is 0 if nothing was drafted ahead."""
        primary = [one for round in self.rounds for one in round.sequences if not one.from_backup]
        accepted = sum(one.accepted for one in primary)
        rejected = sum(one.accepted < one.drafted for one in primary)
        hits = [one.hit for round in self.rounds for one in round.sequences if one.hit is not None]
        return Rates(accepted / max(1, accepted + rejected), mean(hits) if hits else 0.0, lookahead, budget)


def _curve(samples: Iterable[tuple[int, float]]) -> Curve:
    by_rows = defaultdict(list)
    for rows, seconds in samples:
        by_rows[rows].append(seconds)
    return Curve({rows: median(times) for rows, times in by_rows.items()})


def read_round_log(path: Path) -> dict[Source, Recording]:
    recordings: dict[Source, Recording] = defaultdict(Recording)
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise OptionError(f"{path} is a round log of version {version}; this release reads version {VERSION}")
            line = msgspec.json.decode(text, type=_Line)
        except msgspec.DecodeError as error:
            raise OptionError(f"{path}, line {number}: not a round from bench --round-log: {error}") from None
        recordings[line.engine].observe(line.round)
    return {source: recording for source, recording in recordings.items() if recording.rounds}
