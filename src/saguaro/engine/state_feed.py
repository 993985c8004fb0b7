"""Picks the target's hidden states that go to the speculator after a pass."""

from collections.abc import Mapping

from saguaro.engine.verifier import ScheduledSequence, VerifyResult
from saguaro.runtime.states import KeptStates
from saguaro.speculation.messages import States

# The most that is sent after one pass. A drafter that lacks more, as after a restart, gets the rest in later rounds.
MAX_BYTES = 8 << 20


def due_states(
    kept: KeptStates, wanted: Mapping[int, int], batch: list[ScheduledSequence], results: list[VerifyResult]
) -> list[States]:
    """The states of each sequence's verified positions, from the one in `wanted` on. Call it before the commit."""
    lacking = []
    for scheduled, result in zip(batch, results, strict=True):
        start = wanted.get(scheduled.sequence.number)
        if start is not None and start < scheduled.end + len(result.path):
            # The accepted nodes still lie where they ran, after the verified tokens.
            accepted = [scheduled.end + index for index in result.path][max(0, start - scheduled.end) :]
            lacking.append((scheduled.sequence, start, [*range(start, scheduled.end), *accepted]))
    due = []
    groups = []  # the slots of each
    rows_left = max(1, MAX_BYTES // kept.row_bytes)
    # A sequence that is decoding lacks only a few, and must not wait behind a prompt.
    for sequence, start, indices in sorted(lacking, key=lambda one: len(one[2])):
        if slots := [sequence.table.slot(index) for index in indices[:rows_left]]:
            pages = list(sequence.table.pages) if kept.aux_layers.reads_cache else []
            due.append((sequence.number, start, pages))
            groups.append(slots)
            rows_left -= len(slots)
    each = zip(due, kept.read(groups), strict=True)
    return [States(number, start, data, pages) for (number, start, pages), data in each]
