"""Tells a mark that a text talks about from one that it uses."""

import re

_SIGNS = re.compile(r'[`"\\\n]')
# After a mark, these show that a sentence goes on.
_GOES_ON = re.compile(r" [^\s{\[<]|[.,;:!?)]")


class Quoting:
    """Follows a text as it grows, and knows whether it has ended inside code or inside quotes."""

    def __init__(self) -> None:
        self.in_code = False  # a fence has an odd number of backticks too
        self._in_quotes = False
        self._escaped_at = -1
        self._length = 0
        self._last = ""

    def feed(self, text: str) -> None:
        for sign in _SIGNS.finditer(text):
            place = self._length + sign.start()
            if sign[0] == "`":
                self.in_code = not self.in_code
            elif sign[0] == "\n":
                self._in_quotes = False
            elif place == self._escaped_at:
                continue
            elif sign[0] == '"':
                self._in_quotes = not self._in_quotes
            else:
                self._escaped_at = place + 1
        self._length += len(text)
        self._last = text[-1:] or self._last

    def is_mention(self, following: str) -> bool:
        """Of a mark that stands here, given the two characters after it."""
        in_sentence = self._last in (" ", "(") and _GOES_ON.match(following)
        in_quotes = self._in_quotes and following[:1] not in ("", "\n")  # else they are never closed
        return bool(self.in_code or in_quotes or self._last == "'" or in_sentence)
