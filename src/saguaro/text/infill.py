"""Fill in the middle: the prompt that has a code model write what belongs between two texts."""

from collections.abc import Sequence
from dataclasses import dataclass

from saguaro.errors import PromptError
from saguaro.text.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle: in Qwen and CodeGemma, Granite, DeepSeek, and Code Llama.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
)
_REPOSITORY, _NEXT_FILE = "<|repo_name|>", "<|file_sep|>"
# A middle ends at any of these, which an instruction-tuned model may not list as end tokens.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|file_separator|>", "\u2581<EOT>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    begun: str = ""  # the start of the middle
    files: Sequence[tuple[str, str]] = ()  # the name and text of other files, as context

    def tokens(self, tokenizer: Tokenizer, max_tokens: int) -> list[int]:
        marks = marks_of(tokenizer)
        if marks is None:
            raise PromptError("this model has no fill-in-the-middle tokens, so it cannot take a suffix")
        before_prefix, before_suffix, before_middle = marks
        parts = [*self._context(tokenizer), before_prefix, self.prefix, before_suffix, self.suffix]
        tokens = tokenizer.encode("")
        for part in (*parts, before_middle, self.begun):
            tokens += [part] if isinstance(part, int) else tokenizer.encode_literally(part, max_tokens)
            if len(tokens) > max_tokens:
                break
        return tokens

    def _context(self, tokenizer: Tokenizer) -> list[int | str]:
        repository, next_file = tokenizer.token_id(_REPOSITORY), tokenizer.token_id(_NEXT_FILE)
        if not self.files or repository is None or next_file is None:
            return [f"{text}\n\n" for _, text in self.files]
        parts: list[int | str] = [repository, "project\n"]
        for name, text in (*self.files, ("current", "")):
            parts += [next_file, f"{name}\n{text}"]
        return parts


def marks_of(tokenizer: Tokenizer) -> list[int] | None:
    for spelling in _SPELLINGS:
        ids = [token for token in map(tokenizer.token_id, spelling) if token is not None]
        if len(ids) == len(spelling):
            return ids
    return None


def end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    ids = map(tokenizer.token_id, (*_ENDS, _REPOSITORY, _NEXT_FILE))
    return frozenset(token for token in ids if token is not None).union(marks_of(tokenizer) or ())
