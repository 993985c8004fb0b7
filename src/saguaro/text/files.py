"""Reads the text of a user's file."""

import json
import re
from pathlib import Path

from saguaro.errors import PromptError

# The answers of `json.detect_encoding` that come from a byte-order mark. Its others are guesses.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def decode_text(data: bytes, source: str, encoding: str = "utf-8") -> str:
    """Text with plain line feeds. A byte-order mark wins over `encoding`."""
    if (detected := json.detect_encoding(data)) in _MARKED:
        encoding = detected.removesuffix("-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{source}, line {line}: this is not {encoding.upper()}; save it as UTF-8") from None
    except (LookupError, UnicodeError):
        raise PromptError(f"{encoding!r} is no text encoding; Excel's plain CSV is often cp1252") from None
    if "\0" in text:
        raise PromptError(f"{source} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    # Files that were joined have a mark at the start of each part.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))
