"""Keeps prefixes on disk, so that they outlive the process. It is asked after the prefix cache in memory.

A sequence's pages are stored in *segments* of `SEGMENT_TOKENS`, and a shorter one where it may be resumed. A model with
windows or recurrent layers also stores each resume point. A file's key is a hash of the model, the salt, and every
token up to the file's end.
"""

import hashlib
import weakref
from collections.abc import Sequence as Many

import numpy as np

from saguaro.engine.sequence import Sequence
from saguaro.kv.files import KEY_BYTES, PromptFiles
from saguaro.kv.pages import PAGE_SIZE, ResumePoint
from saguaro.runtime import snapshots
from saguaro.runtime.runner import Runner

SEGMENT_TOKENS = 256
# A chat's next turn may lack the last few tokens of this one's prompt, such as an opening <think>.
_DROPPED_TOKENS = 6


class _Keys:
    """The hash of each prefix of one sequence that ends at a page boundary."""

    def __init__(self, model: bytes, salt: bytes) -> None:
        self._hashes = [_hash(model, salt)]
        self.stored = 0  # leading tokens whose whole segments have been offered to the disk

    def extend(self, tokens: list[int]) -> None:
        for end in range(len(self._hashes) * PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
            self._hashes.append(_hash(self._hashes[-1], np.array(tokens[end - PAGE_SIZE : end], "<i8").tobytes()))

    def segment(self, end: int) -> bytes:
        return self._hashes[end // PAGE_SIZE]

    def resume_point(self, length: int) -> bytes:
        return _hash(self.segment(length), b"resume point")


class PromptCache:
    def __init__(self, files: PromptFiles, runner: Runner, model: bytes) -> None:
        """`model` stands for all that the caches' bits depend on, beside the tokens."""
        self._files = files
        self._runner = runner
        self._model = model
        self._keys: weakref.WeakKeyDictionary[Sequence, _Keys] = weakref.WeakKeyDictionary()

    def restore(self, sequence: Sequence) -> None:
        """Moves a sequence that has just been given its pages to the end of the longest stored prefix."""
        if sequence.is_scoring or not sequence.params.cache_prompt:
            return
        keys = self._keys_of(sequence)
        # The last token has to run, for its logits.
        limit = len(sequence.tokens) - 1
        while length := self._longest(keys, sequence.table.length, limit):
            limit = self._try_restore(sequence, keys, length)

    def store(self, sequence: Sequence, made: Many[ResumePoint]) -> None:
        """After each commit, with the resume points that it made."""
        if not sequence.params.cache_prompt:
            return
        keys = self._keys_of(sequence)
        while keys.stored + SEGMENT_TOKENS <= sequence.table.length:
            keys.stored += SEGMENT_TOKENS
            self._store_segment(sequence, keys, keys.stored)
        for point in made:
            self._store_resume_point(sequence, keys, point)

    def store_ends(self, sequence: Sequence) -> None:
        """Before a sequence gives up its pages: the end of its prompt, for a retry, and its own, for the next turn."""
        table = sequence.table
        if not (sequence.params.cache_prompt and table.length):
            return
        keys = self._keys_of(sequence)
        ends = (min(table.length, len(sequence.prompt) - _DROPPED_TOKENS), table.length)
        for point in table.resume_points(sorted({end - end % PAGE_SIZE for end in ends if end >= PAGE_SIZE})):
            self._store_resume_point(sequence, keys, point)
        self._files.touch([keys.segment(end) for end in range(SEGMENT_TOKENS, table.length + 1, SEGMENT_TOKENS)])

    def clear(self) -> None:
        self._files.clear()

    def _keys_of(self, sequence: Sequence) -> _Keys:
        if sequence not in self._keys:
            self._keys[sequence] = _Keys(self._model, sequence.table.salt)
        keys = self._keys[sequence]
        keys.extend(sequence.cache_keys)
        return keys

    def _longest(self, keys: _Keys, known: int, limit: int) -> int:
        """The greatest length above `known` whose files are all there, or 0."""
        whole = known - known % SEGMENT_TOKENS
        while whole + SEGMENT_TOKENS <= limit and self._files.has(keys.segment(whole + SEGMENT_TOKENS)):
            whole += SEGMENT_TOKENS
        highest = min(limit - limit % PAGE_SIZE, whole + SEGMENT_TOKENS - PAGE_SIZE)
        for length in range(highest, known, -PAGE_SIZE):
            needed = [keys.segment(length), *[keys.resume_point(length)] * bool(self._runner.pool.hybrid)]
            if all(map(self._files.has, needed)):
                return length
        return 0

    def _try_restore(self, sequence: Sequence, keys: _Keys, length: int) -> int:
        """Returns the greatest length that is still worth trying: none, or one that stops before a damaged file."""
        runner, table = self._runner, sequence.table
        beside_pages = self._files.read(keys.resume_point(length)) if runner.pool.hybrid else []
        if beside_pages is None:
            return length - 1
        # A pending copy of a state may read or write what is about to be filled.
        runner.commit([])
        used = []
        for start in range(table.length - table.length % SEGMENT_TOKENS, length, SEGMENT_TOKENS):
            end = min(start + SEGMENT_TOKENS, length)
            used.append(keys.segment(end))
            if (arrays := self._files.read(used[-1])) is None:
                return end - 1
            # The pages before the table's length are shared, and right already.
            shared = max(0, table.length - start) // PAGE_SIZE
            pages = table.pages[start // PAGE_SIZE + shared : end // PAGE_SIZE]
            snapshots.write_pages(runner, pages, [array[shared:] for array in arrays])
        snapshots.write_resume_point(runner, table.skip_to(length), beside_pages)
        self._files.touch([*used, keys.resume_point(length)])
        return 0

    def _store_segment(self, sequence: Sequence, keys: _Keys, end: int) -> None:
        if not self._files.has(keys.segment(end)):
            start = (end - 1) // SEGMENT_TOKENS * SEGMENT_TOKENS
            pages = sequence.table.pages[start // PAGE_SIZE : end // PAGE_SIZE]
            self._files.write(keys.segment(end), snapshots.read_pages(self._runner, pages))

    def _store_resume_point(self, sequence: Sequence, keys: _Keys, point: ResumePoint) -> None:
        self._store_segment(sequence, keys, point.length)
        if self._runner.pool.hybrid and not self._files.has(keys.resume_point(point.length)):
            self._files.write(keys.resume_point(point.length), snapshots.read_resume_point(self._runner, point))


def _hash(before: bytes, part: bytes) -> bytes:
    return hashlib.blake2b(part, key=before, digest_size=KEY_BYTES).digest()
