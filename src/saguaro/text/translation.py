"""Carries text from a target's tokens to those of a draft with another tokenizer, and the draft's guesses back."""

import itertools
import json
import re
from collections.abc import Sequence

import numpy as np
import tokenizers

from saguaro.arrays import Ints
from saguaro.json_types import Json, JsonObject
from saguaro.text.vocabulary import Vocabulary

# Python stands these in for bytes that are no whole character.
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")
# The text is normally settled up to the start of its last word. Where no word starts among this many last tokens,
# as in Chinese, the text before them is settled all the same.
_OPEN_TOKENS = 6
# Where the two tokenizers share no boundary for this many tokens, one is forced.
_MAX_OPEN_TOKENS = 24


class Translation:
    def __init__(self, target: Vocabulary, draft: Vocabulary, draft_tokenizer_json: str) -> None:
        described = json.loads(draft_tokenizer_json)
        self._encoder = tokenizers.Tokenizer.from_str(json.dumps(_without_leading_space(described)))
        self._encoder.no_truncation()
        self._encoder.no_padding()
        # What the draft expects before any text, such as a BOS token.
        self.opening: list[int] = [token for token in self._encoder.encode("").ids if token not in draft.ends][:1]
        # Text that spells a control token stays text.
        self._encoder.encode_special_tokens = True
        self._target = target
        self._draft = draft
        self._target_bytes = {token: target.bytes_of(token) for token in target.tokens.keys() - target.control}
        self._draft_bytes = {token: draft.bytes_of(token) for token in draft.tokens.keys() - draft.control}
        self._draft_by_bytes = {text: token for token, text in sorted(self._draft_bytes.items())}
        self._controls = _paired_controls(target, draft)

    def target_tokens(self, draft_vocab: int) -> Ints:
        """For each of the draft's tokens, the target's with the same text, or else with its longest start, or -1."""
        # SentencePiece has two tokens for some bytes. The later is the one that it uses in text.
        by_bytes = {text: token for token, text in sorted(self._target_bytes.items())}
        tokens = np.full(draft_vocab, -1)
        for draft_token, text in self._draft_bytes.items():
            starts = (text[:size] for size in range(len(text), 0, -1))
            if draft_token < draft_vocab:
                tokens[draft_token] = next((by_bytes[start] for start in starts if start in by_bytes), -1)
        for draft_token, target_token in _paired_controls(self._draft, self._target).items():
            if draft_token < draft_vocab:
                tokens[draft_token] = target_token
        return tokens

    def encode(self, tokens: Sequence[int]) -> list[int]:
        """The draft's tokens for the target's. A control token that has no counterpart is left out."""
        encoded: list[int] = []
        for is_text, run in itertools.groupby(tokens, self._target_bytes.__contains__):
            if is_text:
                encoded += self._encode_bytes(b"".join(self._target_bytes[token] for token in run))
            else:
                encoded += [self._controls[token] for token in run if token in self._controls]
        return encoded

    def settle(self, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """How many of these tokens have a translation that no later text will change, and that translation.

        The last word is always left open, since the draft may have one token for it and what follows.
        """
        whole = self.encode(tokens)
        for cut in range(len(tokens) - 1, max(0, len(tokens) - _MAX_OPEN_TOKENS), -1):
            if self._starts_word(tokens[cut]) or cut <= len(tokens) - _OPEN_TOKENS:
                rest = self.encode(tokens[cut:])
                if rest and whole[-len(rest) :] == rest:
                    return cut, whole[: -len(rest)]
        cut = len(tokens) - _OPEN_TOKENS if len(tokens) > _MAX_OPEN_TOKENS else 0
        return cut, self.encode(tokens[:cut])

    def _starts_word(self, token: int) -> bool:
        text = self._target_bytes.get(token)
        return text is None or (text.startswith(b" ") and not text.isspace())

    def _encode_bytes(self, text: bytes) -> list[int]:
        encoded: list[int] = []
        for index, part in enumerate(_STRAY_BYTES.split(text.decode(errors="surrogateescape"))):
            if index % 2:  # split puts the stray bytes at the odd places
                encoded += self._encode_stray(part.encode(errors="surrogateescape"))
            elif part:
                encoded += self._encoder.encode(part, add_special_tokens=False).ids
        return encoded

    def _encode_stray(self, stray: bytes) -> list[int]:
        """Part of a character, in the longest tokens that the draft has for such bytes."""
        encoded = []
        start = 0
        while start < len(stray):
            ends = range(min(len(stray), start + 3), start, -1)
            end = next((end for end in ends if stray[start:end] in self._draft_by_bytes), None)
            if end is not None:
                encoded.append(self._draft_by_bytes[stray[start:end]])
            start = end or start + 1
        return encoded


def _paired_controls(source: Vocabulary, other: Vocabulary) -> dict[int, int]:
    """The other's token for each control token that has one: that of the same name, or for an end, an end."""
    by_name = {other.tokens[token]: token for token in other.added if token in other.tokens}
    pairs = {}
    for token in source.control:
        if source.tokens.get(token) in by_name:
            pairs[token] = by_name[source.tokens[token]]
        elif token in source.ends and other.ends:
            # A chat model's end of turn mostly comes after its end of text.
            pairs[token] = max(other.ends)
    return pairs


def _without_leading_space(described: Json) -> Json:
    """Some tokenizers put a space before their input. Here an input is mostly from the middle of a text."""
    if isinstance(described, list):
        return [_without_leading_space(step) for step in described]
    if not isinstance(described, dict):
        return described
    if described.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    changes: dict[str, JsonObject] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
    }
    nested = ("normalizer", "normalizers", "pre_tokenizer", "pretokenizers")
    inner = {key: _without_leading_space(described[key]) for key in nested if key in described}
    return described | inner | changes.get(described.get("type", ""), {})
