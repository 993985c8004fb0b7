"""The limits that llguidance itself enforces, on its lexer and its parser. docs/limits.md lists them."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLParserLimits

# The lines of an error that quote the grammar or a pattern, or stand for the parser's state.
_QUOTATION = re.compile(r"\s|\d+ \| |<non-verbose/>")


@functools.cache
def limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,  # an optional property takes four, and a choice one
        initial_lexer_fuel=250_000,  # about 50 MB of lexer before the first token
        step_lexer_fuel=200_000,
        max_lexer_states=250_000,  # a string with a maxLength takes five for each character
        verbose_errors=False,
    )


def reason_of(error: str) -> str:
    """One of llguidance's errors, without its quotation of the grammar."""
    own_lines = [line for line in error.splitlines() if not _QUOTATION.match(line)]
    reason = " ".join(own_lines).rpartition("failed to compile JSON schema: ")[2].strip()
    return f"{reason:.500}"
