"""Earlier replies, kept for later requests to copy from. Like cached prefixes, they are never shared across salts."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from saguaro.ops._native import TextIndex

# A token takes at most 50 bytes, so all replies take at most 13 MB.
MAX_TOKENS = 1 << 18
# What a salt takes by itself, counted in tokens.
_SALT_TOKENS = 32
_END = -1


@dataclass
class _Kept:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    index: TextIndex = field(default_factory=TextIndex)


class Replies:
    def __init__(self, max_tokens: int = MAX_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._by_salt: OrderedDict[bytes, _Kept] = OrderedDict()  # the least recently added to comes first
        self._tokens = 0

    def index(self, salt: bytes) -> TextIndex | None:
        kept = self._by_salt.get(salt)
        return kept.index if kept else None

    def add(self, salt: bytes, reply: list[int]) -> None:
        if not (reply and self._max_tokens):
            return
        self._append(salt, [*reply, _END])
        while self._tokens > self._max_tokens:
            oldest_salt, oldest = self._by_salt.popitem(last=False)
            self._tokens -= _SALT_TOKENS + len(oldest.tokens)
            if not self._by_salt:
                # Keeping half leaves room for so many more that indexing it again costs little for each.
                self._append(oldest_salt, oldest.tokens[-self._max_tokens // 2 :].tolist())
                return

    def _append(self, salt: bytes, tokens: list[int]) -> None:
        if salt not in self._by_salt:
            self._by_salt[salt] = _Kept()
            self._tokens += _SALT_TOKENS
        self._by_salt.move_to_end(salt)
        self._by_salt[salt].tokens.extend(tokens)
        self._by_salt[salt].index.extend(tokens)
        self._tokens += len(tokens)
