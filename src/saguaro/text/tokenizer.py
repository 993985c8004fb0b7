"""A checkpoint's tokenizer and chat template."""

import filecmp
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saguaro.errors import ModelError, PromptError
from saguaro.text.conversation import normalize
from saguaro.text.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped  # transformers' own object
        self._core = wrapped.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()

    @staticmethod
    def load(folder: Path) -> "Tokenizer":
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").exists():
            raise ModelError(f"{folder} has no tokenizer.json; transformers' save_pretrained writes one")
        try:
            # Not AutoTokenizer: its classes rebuild the splitting rules, and can lose the file's own.
            return Tokenizer(PreTrainedTokenizerFast.from_pretrained(folder))
        except Exception as error:  # tokenizers raises plain Exception
            raise ModelError(f"cannot read the tokenizer in {folder}: {error}") from None

    @property
    def eos_id(self) -> int | None:
        eos: int | None = self.wrapped.eos_token_id
        return eos

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from None
        ids: list[int] = self._core.encode(text, add_special_tokens=special_tokens).ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._core.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    @property
    def has_chat_template(self) -> bool:
        return bool(self.wrapped.chat_template)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The text of a conversation. It has its special tokens, so encode it without adding more."""
        if not self.has_chat_template:
            raise PromptError("this model has no chat template; give it plain text instead")
        conversation = normalize(messages)
        try:
            text: str = self.wrapped.apply_chat_template(
                conversation, **{"add_generation_prompt": True, **variables, "tokenize": False}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise PromptError(f"the chat template refused this conversation: {error}") from None
        return text

    @property
    def vocabulary(self) -> Vocabulary:
        tokens = {token: text for text, token in self._core.get_vocab(with_added_tokens=True).items()}
        return Vocabulary(tokens, frozenset(self._core.get_added_tokens_decoder()))


def same_file(folder: Path, other: Path) -> bool:
    """Whether two models have the very same tokenizer.json, as siblings mostly do."""
    try:
        return filecmp.cmp(folder / "tokenizer.json", other / "tokenizer.json", shallow=False)
    except OSError:
        return False
