"""The grammars of a speculator's sequences. The samples of a request have one grammar, and so share a thread."""

from collections import Counter

from saguaro.grammars.compiler import Grammars
from saguaro.grammars.prefix import Prefix
from saguaro.grammars.thread import GrammarThread


class DraftGrammars:
    def __init__(self, grammars: Grammars | None) -> None:
        """Without `grammars`, as when the target's tokenizer is not at hand, the draft ignores them."""
        self._grammars = grammars
        self._threads: dict[str | None, GrammarThread] = {}
        self._sequences: Counter[str | None] = Counter()  # by grammar, or None for those without

    def open(self, lark: str | None) -> Prefix | None:
        self._sequences[lark] += 1
        if lark not in self._threads:
            self._threads[lark] = GrammarThread()
            self._note_company()
        if lark is None or self._grammars is None:
            return None
        return self._grammars.start(lark, self._threads[lark])

    def close(self, lark: str | None) -> None:
        self._sequences[lark] -= 1
        if not self._sequences[lark]:
            del self._sequences[lark], self._threads[lark]
            self._note_company()

    def _note_company(self) -> None:
        for thread in self._threads.values():
            thread.is_alone = len(self._threads) == 1
