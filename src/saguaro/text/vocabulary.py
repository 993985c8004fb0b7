"""A tokenizer's table, in a form that can travel: what a draft must know of its target's tokens."""

import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from saguaro.json_types import JsonMapping
from saguaro.text import gguf_tokenizer

# Byte-level tokenizers show a printable byte as itself, and the others as characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Vocabulary(msgspec.Struct, frozen=True):
    tokens: dict[int, str]
    added: frozenset[int]  # they are matched whole, and spelt as they are
    control: frozenset[int] = frozenset()  # those of them that are no part of the text
    ends: frozenset[int] = frozenset()  # those that end a reply
    is_byte_level: bool = True

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Whether ids mean the same in both. Added tokens may differ: a draft then only guesses them badly."""
        ordinary = (self.tokens.keys() - self.added) | (other.tokens.keys() - other.added)
        return all(self.tokens.get(token) == other.tokens.get(token) for token in ordinary)

    def bytes_of(self, token: int) -> bytes:
        piece = self.tokens.get(token, "")
        return piece.encode() if token in self.added else piece_bytes(piece, self.is_byte_level)


def piece_bytes(piece: str, is_byte_level: bool) -> bytes:
    """The bytes of a token that is not an added one. They may be part of a character."""
    if is_byte_level and all(character in _BYTES for character in piece):
        return bytes(_BYTES[character] for character in piece)
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a unigram model lists its tokens, with their scores


class _File(msgspec.Struct):
    model: _TokenizerModel
    added_tokens: list[_Added] = []
    decoder: msgspec.Raw = msgspec.Raw()


def read_vocabulary(source: Path | JsonMapping, ends: Collection[int]) -> Vocabulary:
    """From a folder, or from a GGUF file's metadata. It builds no tokenizer, and so takes only a moment."""
    if not isinstance(source, Path):
        tokens, added, control = gguf_tokenizer.table(source)
        return Vocabulary(tokens, added, control, frozenset(ends), source["tokenizer.ggml.model"] == "gpt2")
    file = msgspec.json.decode((source / "tokenizer.json").read_bytes(), type=_File)
    if isinstance(vocab := file.model.vocab, dict):
        tokens = {token: piece for piece, token in vocab.items()}
    else:
        tokens = {token: piece for token, (piece, _) in enumerate(vocab)}
    return Vocabulary(
        tokens | {one.id: one.content for one in file.added_tokens},
        added=frozenset(one.id for one in file.added_tokens),
        control=frozenset(one.id for one in file.added_tokens if one.special),
        ends=frozenset(ends),
        is_byte_level=b"ByteLevel" in bytes(file.decoder),
    )
