"""Keeps a message's text from spelling control tokens: in a chat, only the template makes those.

Before the template runs, a character that each control token needs, such as "<", is masked wherever a caller wrote
it. Whatever control token is in the template's output is therefore its own, however it cut or joined the texts. The
output goes to a twin of the tokenizer that knows the control tokens by secret names alone.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping

import tokenizers

from saguaro.errors import PromptError
from saguaro.json_types import Json
from saguaro.text.tokenizer import Tokenizer, encode_within

_PUNCTUATION = re.compile(r"[^\w\s]")
# Masks are lone surrogates, which no valid text has.
_FIRST_MASK = 0xD800


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        """Those of the texts that are added tokens, and not mere words or white space, are control tokens."""
        self._tokenizer = tokenizer
        keys = {text: _PUNCTUATION.search(text) for text in texts if text in tokenizer.added_tokens}
        characters = sorted({key[0] for key in keys.values() if key})
        self._masks = {character: chr(_FIRST_MASK + index) for index, character in enumerate(characters)}

        self._secret = secrets.token_hex(8)
        controls = sorted((text for text, key in keys.items() if key), key=len, reverse=True)
        self._names = {text: f"{self._secret}{index}x" for index, text in enumerate(controls)}
        self._pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._twin, self._real_ids = _twin(tokenizer, self._names)
        self._control_ids = {tokenizer.added_tokens[text] for text in controls} - {tokenizer.wrapped.unk_token_id}
        self._named_ids = {self._twin.token_to_id(name) for name in self._names.values()}

    def mask(self, value: Json) -> Json:
        """Masks every string in a structure."""
        if isinstance(value, str):
            return self._mask_text(value)
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask(item) for item in value]
        return value

    def unmask(self, text: str) -> str:
        for character, mask in self._masks.items():
            text = text.replace(mask, character)
        return text

    def unmask_tags(self, text: str, tags: Collection[str]) -> str:
        for tag in tags:
            text = text.replace(self._mask_text(tag), tag)
        return text

    def unescape(self, text: str) -> str:
        """Brings back the masks that a template wrote as JSON's escapes."""
        for mask in self._masks.values():
            text = text.replace(f"\\u{ord(mask):x}", mask)
        return text

    def encode(self, masked: str, max_tokens: int | None = None) -> list[int]:
        named, count = self._pattern.subn(lambda control: self._names[control[0]], masked)
        named = self.unmask(named)
        ids = encode_within(self._twin, named, special_tokens=False, max_tokens=max_tokens)
        if sum(token in self._named_ids for token in ids) < count:
            ids = encode_within(
                self._twin, self._with_unmatched_spelt(named), special_tokens=False, max_tokens=max_tokens
            )
        if not self._control_ids.isdisjoint(ids):
            ids = [piece for token in ids for piece in self._as_text(token)]
        return [self._real_ids.get(token, token) for token in ids]

    def _with_unmatched_spelt(self, named: str) -> str:
        """Some tokenizers match an added token only in some places, as after a space. Elsewhere it is text to them."""
        [encoding] = self._twin.encode_batch([named], add_special_tokens=False)
        spans = (span for token, span in zip(encoding.ids, encoding.offsets, strict=True) if token in self._named_ids)
        matched = {named.find(self._secret, *span) for span in spans}
        texts = {name: text for text, name in self._names.items()}
        return re.sub(
            rf"{self._secret}\d+x", lambda name: name[0] if name.start() in matched else texts[name[0]], named
        )

    def _mask_text(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start} of a message") from None
        for character, mask in self._masks.items():
            text = text.replace(character, mask)
        return text

    def _as_text(self, token: int) -> list[int]:
        """Some vocabularies can also reach a control token by merging its letters."""
        if token not in self._control_ids or token in self._real_ids:
            return [token]
        letters = self._twin.model.id_to_token(token)
        return [piece.id for letter in letters for piece in self._twin.model.tokenize(letter)]


def _twin(tokenizer: Tokenizer, names: Mapping[str, str]) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """It shares the tokenizer's vocabulary, but numbers its added tokens anew. Also gives their real ids."""
    core = tokenizer.wrapped.backend_tokenizer
    twin = tokenizers.Tokenizer(core.model)
    for step in ("normalizer", "pre_tokenizer"):
        if getattr(core, step) is not None:
            setattr(twin, step, getattr(core, step))
    # New ids are counted from the vocabulary's size. Where that has gaps, the first of them are taken already.
    vocabulary = twin.get_vocab()
    twin.add_tokens([secrets.token_hex(8) for _ in range(len(vocabulary), max(vocabulary.values()) + 1)])

    renamed = {
        number: tokenizers.AddedToken(
            names.get(token.content, token.content),
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )
        for number, token in core.get_added_tokens_decoder().items()
    }
    twin.add_tokens(list(renamed.values()))
    new_ids = {token.content: number for number, token in twin.get_added_tokens_decoder().items()}
    return twin, {new_ids[token.content]: number for number, token in renamed.items()}
