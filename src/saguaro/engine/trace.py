"""A timeline in the Trace Event format, which Perfetto opens: the verifier and the speculator as two tracks."""

import json
import re
from typing import Any

from saguaro.rounds import Round
from saguaro.writing import Journal

_VERIFIER, _SPECULATOR = 1, 2
_OPENING = re.compile(rb'\[\n\{"pid": 1, "ph": "M", "name": "thread_name", "tid": 1, "args": \{"name": "verifier"')

_Event = dict[str, Any]


class Trace:
    """Written a round at a time. The format allows the closing bracket to be missing, so a crash loses nothing."""

    def __init__(self, path: str) -> None:
        self._journal = Journal(path, "trace", _OPENING)
        self._write("[\n", [_track(_VERIFIER, "verifier"), _track(_SPECULATOR, "speculator")])

    def observe(self, round: Round) -> None:
        counts = {
            "rows": round.rows,
            "tokens": round.tokens,
            "hits": sum(one.hit is True for one in round.sequences),
            "misses": sum(one.hit is False for one in round.sequences),
        }
        events = [
            _slice(_VERIFIER, "wait for draft", round.asked_s, round.proposed_s, {}),
            _slice(_VERIFIER, "verify" if round.sequences else "prefill", round.proposed_s, round.verified_s, counts),
        ]
        for step in round.draft_steps:
            events.append(_slice(_SPECULATOR, step.kind, step.start_s, step.end_s, {"rows": step.rows}))
        self._write(",\n", events)

    def close(self) -> None:
        self._journal.write("\n]\n")
        self._journal.close()

    def _write(self, opening: str, events: list[_Event]) -> None:
        self._journal.write(opening + ",\n".join(json.dumps({"pid": 1, **event}) for event in events))


def _track(track: int, name: str) -> _Event:
    return {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}


def _slice(track: int, name: str, start_s: float, end_s: float, details: dict[str, int]) -> _Event:
    start_us, end_us = int(start_s * 1e6), int(end_s * 1e6)
    return {"ph": "X", "name": name, "tid": track, "ts": start_us, "dur": end_us - start_us, "args": details}
