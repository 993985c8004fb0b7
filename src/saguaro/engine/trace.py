"""A timeline in the Trace Event format, which Perfetto opens: the verifier and the speculator as two lanes."""

import json
from typing import Any, TextIO

from saguaro.engine.record import Round

_VERIFIER, _SPECULATOR = 1, 2


class Trace:
    """Written as it goes. The format allows the closing bracket to be missing, so a crash loses nothing."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._separator = "[\n"
        for lane, name in ((_VERIFIER, "verifier"), (_SPECULATOR, "speculator")):
            self._write(ph="M", name="thread_name", tid=lane, args={"name": name})

    def observe(self, round: Round) -> None:
        counts = {
            "rows": round.rows,
            "tokens": round.tokens,
            "hits": sum(one.hit is True for one in round.sequences),
            "misses": sum(one.hit is False for one in round.sequences),
        }
        self._slice(_VERIFIER, "wait for draft", round.asked_s, round.proposed_s, {})
        self._slice(_VERIFIER, "verify" if round.sequences else "prefill", round.proposed_s, round.verified_s, counts)
        for step in round.draft_steps:
            self._slice(_SPECULATOR, step.kind, step.start_s, step.end_s, {"rows": step.rows})
        self._file.flush()

    def close(self) -> None:
        self._file.write("\n]\n")

    def _slice(self, lane: int, name: str, start_s: float, end_s: float, details: dict[str, int]) -> None:
        start_us, end_us = int(start_s * 1e6), int(end_s * 1e6)
        self._write(ph="X", name=name, tid=lane, ts=start_us, dur=end_us - start_us, args=details)

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps({"pid": 1, **event}))
        self._separator = ",\n"
