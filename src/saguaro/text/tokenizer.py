"""A checkpoint's tokenizer and chat template."""

import copy
import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from saguaro.cancellation import checkpoint
from saguaro.errors import OptionError, PromptError, PromptTooLong
from saguaro.json_types import JsonMapping
from saguaro.text import gguf_tokenizer
from saguaro.text.files import read_text
from saguaro.text.vocabulary import piece_bytes

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

# A tokenizer takes hundreds of bytes for each token, so a long text is first counted in pieces of this many characters.
_PIECE = 1 << 16
_UNCOUNTED_BYTES = 4 * _PIECE
# Each piece is counted after this much of the text before it, so that the cut changes nothing.
_OVERLAP = 512
# That may miscount a longer word by a token, so a text that is this near to its limit is encoded whole.
_MARGIN_TOKENS = 256
# Counting takes about a second for 3 MB. A text past either of these is counted only until it is plainly too long.
_MAX_COUNTED_BYTES = 4 << 20
_MAX_COUNTED_TOKENS = 1 << 20
# Time and memory go by characters, which a limit on tokens does not bound: one token may be 128 spaces.
# Prose and code have under five characters for each token.
_CHARACTERS_PER_TOKEN = 5
_SPARE_CHARACTERS = 1 << 20
_TEKKEN_INST_ID = 3


class Tokenizer:
    def __init__(self, wrapped: "PreTrainedTokenizerFast") -> None:
        self.wrapped = wrapped  # transformers' own object
        self._core = wrapped.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()

    @staticmethod
    def load(source: Path | JsonMapping) -> "Tokenizer":
        """From a folder, or from a GGUF file's metadata."""
        from transformers import PreTrainedTokenizerFast

        if not isinstance(source, Path):
            return Tokenizer(PreTrainedTokenizerFast(**gguf_tokenizer.describe(source)))
        # Not AutoTokenizer: its classes rebuild the splitting rules, and can lose the file's own.
        wrapped = PreTrainedTokenizerFast.from_pretrained(source, fix_mistral_regex=False)
        # transformers' own mending goes by the model's type alone, and would spoil Mistral's other tokenizers.
        _mend_tekken(wrapped.backend_tokenizer, source)
        if not wrapped.chat_template and (legacy := source / "chat_template.json").exists():
            wrapped.chat_template = json.loads(legacy.read_bytes())["chat_template"]
        if isinstance(wrapped.chat_template, str):  # an editor's byte-order mark would go into every prompt
            wrapped.chat_template = wrapped.chat_template.removeprefix("\ufeff")
        return Tokenizer(wrapped)

    @property
    def eos_id(self) -> int | None:
        eos: int | None = self.wrapped.eos_token_id
        return eos

    def encode(self, text: str, special_tokens: bool = True, max_tokens: int | None = None) -> list[int]:
        return encode_within(self._core, text, special_tokens, max_tokens)

    def encode_literally(self, text: str, max_tokens: int | None = None) -> list[int]:
        """A text that spells a special token stays text."""
        return encode_within(self._literal_core, text, False, max_tokens)

    @cached_property
    def _literal_core(self) -> "tokenizers.Tokenizer":
        core = copy.deepcopy(self._core)
        core.encode_special_tokens = True
        return core

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._core.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def decode_long(self, ids: list[int]) -> str:
        """As `decode`, but it lets other threads run meanwhile."""
        text: str = self._core.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def decoder(self, skip_special_tokens: bool, shown: Collection[str] = ()) -> Callable[[Sequence[int]], str]:
        """A function that decodes. The special tokens in `shown` are never left out."""
        kept = {token for text, token in self.special_tokens.items() if text in shown} if shown else set()
        if not (skip_special_tokens and kept):
            return partial(self.decode, skip_special_tokens=skip_special_tokens)
        hidden = set(self.special_tokens.values()) - kept
        return lambda ids: self.decode([token for token in ids if token not in hidden])

    def special_tokens_in(self, texts: Collection[str]) -> set[str]:
        valid = [text.encode(errors="ignore").decode() for text in texts]
        pieces = (piece for one in self._core.encode_batch(valid, add_special_tokens=False) for piece in one.ids)
        return {text for text in map(self._core.id_to_token, set(pieces)) if text in self.special_tokens}

    def token_id(self, text: str) -> int | None:
        token: int | None = self._core.token_to_id(text)
        return token

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, before the text is split."""
        return {token.content: number for number, token in self._core.get_added_tokens_decoder().items()}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The added tokens that are no part of the text."""
        added = self._core.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special}

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        piece: str = self._core.id_to_token(token) or ""
        return piece.encode() if piece in self.added_tokens else piece_bytes(piece, self._is_byte_level)

    def as_json(self) -> str:
        text: str = self._core.to_str()
        return text

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._core.decoder)

    def use_template(self, source: str) -> None:
        """`source` is a Jinja template, or the path of one."""
        import jinja2

        self.wrapped.chat_template = source if re.search("{[{%]", source) else read_text(Path(source).expanduser())
        try:
            self.wrapped.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise OptionError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except Exception:  # the template is valid, and may only want another kind of conversation
            return

    @property
    def has_chat_template(self) -> bool:
        return bool(self.wrapped.chat_template)


def encode_within(core: "tokenizers.Tokenizer", text: str, special_tokens: bool, max_tokens: int | None) -> list[int]:
    """Encodes a text, but raises PromptTooLong if it is long and plainly has more than `max_tokens` tokens.

    That is only a cheap first check, so the result may still be too long.
    """
    try:
        size_bytes = len(text.encode())
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from None
    if max_tokens is not None and size_bytes > max(max_tokens, _UNCOUNTED_BYTES):
        _refuse_too_long(core, text, special_tokens, max_tokens, counts_all=size_bytes <= _MAX_COUNTED_BYTES)
    # The batch form lets other threads run meanwhile.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
    return ids


def _refuse_too_long(
    core: "tokenizers.Tokenizer", text: str, special_tokens: bool, max_tokens: int, counts_all: bool
) -> None:
    def count(part: str) -> int:
        return len(core.encode_batch_fast([part], add_special_tokens=special_tokens)[0]) if part else 0

    tokens = 0
    for start in range(0, len(text), _PIECE):
        checkpoint()
        before = text[max(0, start - _OVERLAP) : start]
        piece = text[start : start + _PIECE]
        tokens += count(before + piece) - count(before)
        if tokens > max_tokens + _MARGIN_TOKENS:
            if not counts_all or tokens > _MAX_COUNTED_TOKENS:
                raise PromptTooLong(f"the prompt is too long: it has more than {max_tokens} tokens").measuring(
                    None, max_tokens
                )
        elif start + len(piece) > _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * tokens:
            raise PromptError(
                f"the prompt is mostly padding: its first {start + len(piece)} characters make only {tokens} tokens, "
                f"and the limit is {_SPARE_CHARACTERS} characters and {_CHARACTERS_PER_TOKEN} more for each token"
            )
    if tokens > max_tokens + _MARGIN_TOKENS:
        message = f"the prompt is too long: it has {tokens} tokens, and the limit is {max_tokens}"
        raise PromptTooLong(message).measuring(tokens, max_tokens)


def _mend_tekken(core: "tokenizers.Tokenizer", folder: Path) -> None:
    """Mistral Small 3.1 and its kin have Tekken's vocabulary, and by mistake Llama 3's rule for cutting text."""
    from tokenizers import Regex, pre_tokenizers

    config = folder / "config.json"
    is_mistral3 = config.exists() and json.loads(config.read_bytes()).get("model_type") == "mistral3"
    steps = core.pre_tokenizer
    is_split = isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Split)
    if is_split and (is_mistral3 or core.token_to_id("[INST]") == _TEKKEN_INST_ID):
        steps[0] = pre_tokenizers.Split(Regex(gguf_tokenizer.TEKKEN), "isolated")


def tokenizer_json(source: Path | JsonMapping) -> str:
    """As `Tokenizer.load(source).as_json()`, but without the seconds that importing transformers takes."""
    import tokenizers

    if isinstance(source, Path):
        core = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        _mend_tekken(core, source)
    else:
        core = gguf_tokenizer.describe(source)["tokenizer_object"]
    text: str = core.to_str()
    return text
