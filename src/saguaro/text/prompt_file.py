"""Reads files of prompts as people save them: JSON Lines, a JSON array, or a prompt on each line."""

import codecs
import json
import logging
import re
from pathlib import Path
from typing import Any

from saguaro.errors import PromptError

logger = logging.getLogger(__name__)

# Text, or the messages of a conversation.
Prompt = str | list[dict[str, Any]]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, source: str) -> str:
    """Text with plain line feeds, from UTF-8 or from whatever a byte-order mark announces."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{source}, line {line}: this is not {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise PromptError(f"{source} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    # Files that were joined have a mark at the start of each part.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}") from None


def read_prompts(path: Path) -> list[Prompt]:
    return _prompts_in(read_text(path), str(path))


def parse_prompts(data: bytes, source: str) -> list[Prompt]:
    return _prompts_in(decode_text(data, source), source)


def _prompts_in(text: str, source: str) -> list[Prompt]:
    if source.lower().endswith((".csv", ".tsv")):
        raise PromptError(f"{source} is a table; give a .txt file with a prompt on each line, or JSON Lines")
    if source.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(r'\s*(\[\s*)?\{\s*"', text):
        prompts = _json_prompts(text, source)
    else:
        prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise PromptError(f"{source} holds no prompts")
    return prompts


def _json_prompts(text: str, source: str) -> list[Prompt]:
    """Reads values one after another, so that they may also be indented or stand in an array."""
    prompts: list[Prompt] = []
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    end, line, unread = 0, 1, set[str]()
    while (start := end + len(gap.match(text, end)[0])) < len(text):  # type: ignore[index]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{source}, line {line}: not valid JSON: {error}") from None
        items = value if isinstance(value, list) else [value]
        prompts += [_prompt(item, f"{source}, line {line}") for item in items]
        unread.update(key for item in items if isinstance(item, dict) for key in item)
        line += text.count("\n", start, end)
    if unread := unread - {"prompt", "messages"}:
        logger.warning("%s: only prompt and messages are read, not %s.", source, ", ".join(sorted(unread)[:8]))
    return prompts


def _prompt(item: Any, place: str) -> Prompt:
    if isinstance(item, dict):
        if isinstance(item.get("messages"), list):
            return list(item["messages"])
        item = item.get("prompt")
    if not isinstance(item, str):
        raise PromptError(f'{place}: expected {{"prompt": "..."}} or {{"messages": [...]}}')
    if not item.strip():
        raise PromptError(f"{place}: the prompt is empty")
    return item
