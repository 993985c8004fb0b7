"""Carries text past a template that would drop, move or refuse it.

The template is given a key in the text's place, a random word that it passes on. The keys are replaced in its output.
"""

import re
import secrets


class Splices:
    def __init__(self) -> None:
        self._secret = f"z{secrets.token_hex(8)}"
        self._insertions: list[tuple[str, str]] = []
        self._endings: set[str] = set()

    def blank(self, ending: str = "") -> str:
        """A key that leaves nothing behind. It takes with it the `ending` that the template puts after it."""
        self._endings.add(ending)
        return f"{self._secret}{'e' if ending else 'b'}"

    def before(self, mark: str, text: str) -> str:
        """A key that puts the text before the nearest mark that stands before the key."""
        self._insertions.append((mark, text))
        return f"{self._secret}{len(self._insertions) - 1}x"

    def apply(self, rendered: str) -> str:
        for ending in self._endings - {""}:
            rendered = rendered.replace(f"{self._secret}e{ending}", "")
        rendered = re.sub(f"{self._secret}[be]", "", rendered)
        pieces = re.split(rf"{self._secret}(\d+)x", rendered)
        waiting = dict(enumerate(self._insertions))
        for place in range(1, len(pieces), 2):
            # A template may repeat a key. Its text goes with the first.
            if insertion := waiting.pop(int(pieces[place]), None):
                mark, text = insertion
                head, found, tail = pieces[place - 1].rpartition(mark)
                pieces[place - 1] = head + text + found + tail if found else tail + text
        return "".join(pieces[::2])
