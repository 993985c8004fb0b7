"""An embedding model or a reranker, as sentence-transformers runs it."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from saguaro.arrays import Floats
from saguaro.checkpoints.encoders import DESCRIPTIONS, EncoderFiles, EncoderKind
from saguaro.config import Settings
from saguaro.errors import ModelError, OptionError, PromptError, PromptTooLong
from saguaro.extras import require
from saguaro.options import is_whole

# No text has more characters than this for each token, unless it is padding. What lies beyond is never tokenized.
_CHARACTERS_PER_TOKEN = 64


class Input(NamedTuple):
    """What one vector or one score is made of. Without texts, the model gets the tokens as they are."""

    texts: tuple[str, ...]  # one, or a query and a document
    tokens: list[int]


class Encoder:
    def __init__(self, files: EncoderFiles, settings: Settings) -> None:
        require("embeddings", f"{files.name}, which is {DESCRIPTIONS[files.kind]},")
        files.fetch()
        self.files = files
        self._model = _load(files, settings)
        self.max_length: int = self._model.max_seq_length
        # The model's own tokenizer changes its settings at each call, so other threads count with a copy.
        self._counter = copy.deepcopy(self._model.tokenizer.backend_tokenizer)
        self._counter.no_truncation()
        self._counter.no_padding()
        self._special_ids = self._counter.encode("").ids
        prompt = self._model.prompts.get(self._model.default_prompt_name) or ""
        self._prompt_tokens = len(self._counter.encode(prompt, add_special_tokens=False))

    def check_kind(self, wanted: EncoderKind) -> None:
        if wanted != self.files.kind:
            raise PromptError(f"{self.files.name} is {DESCRIPTIONS[self.files.kind]}, not {DESCRIPTIONS[wanted]}")

    def input(self, given: str | tuple[str, str] | Sequence[int], cuts: bool) -> Input:
        """A text, a query with a document, or token ids. With `cuts`, what is too long loses its end."""
        if isinstance(given, str):
            return self._texts((given,), cuts)
        if isinstance(given, tuple) and all(isinstance(text, str) for text in given):
            return self._texts(tuple(map(str, given)), cuts)
        return self._ids(given, cuts)

    def run(self, inputs: Sequence[Input]) -> list[Floats]:
        """One batch."""
        texts = [own.texts for own in inputs if own.texts]
        options = {"batch_size": len(inputs), "show_progress_bar": False}
        if self.files.kind == "rerank":
            return list(self._model.predict(texts, **options))
        of_texts = iter(self._model.encode([text for (text,) in texts], **options) if texts else ())
        return [np.asarray(next(of_texts), np.float32) if own.texts else self._embed_ids(own.tokens) for own in inputs]

    def _texts(self, texts: tuple[str, ...], cuts: bool) -> Input:
        limit = self.max_length * _CHARACTERS_PER_TOKEN
        kept = tuple(text[:limit] for text in texts)
        try:
            "".join(kept).encode()
        except UnicodeEncodeError:
            raise PromptError("the input is not valid Unicode") from None
        tokens = self._counter.encode_batch_fast([kept if len(kept) > 1 else kept[0]])[0].ids
        if not cuts:
            self._check_length(len(tokens) + self._prompt_tokens if kept == texts else None)
        return Input(kept, tokens[: self.max_length])

    def _ids(self, given: Any, cuts: bool) -> Input:
        """Some clients send the ids of OpenAI's tokenizer, whatever the model. Those must not be taken for ours."""
        foreign = PromptError(
            f"the token ids are not from the tokenizer of {self.files.name}; send text "
            "(in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
        )
        if not isinstance(given, list | tuple) or not given or not all(map(is_whole, given)):
            raise PromptError("an input is a text, or a non-empty list of token ids")
        ids = list(map(int, given[: self.max_length * _CHARACTERS_PER_TOKEN]))
        if not all(0 <= token < self._counter.get_vocab_size() for token in ids):
            raise foreign
        if self._special_ids and set(self._special_ids) <= {ids[0], ids[-1]}:
            if not cuts:
                self._check_length(len(given))
            return Input((), [*ids[:-1][: self.max_length - 1], ids[-1]])
        text = self._counter.decode(ids, skip_special_tokens=False)
        if self._counter.encode(text, add_special_tokens=False).ids != ids:
            raise foreign
        return self._texts((text,), cuts)

    def _check_length(self, tokens: int | None) -> None:
        if tokens is None or tokens > self.max_length:
            count = tokens or f"more than {self.max_length}"
            message = f"the input is too long: it has {count} tokens, and the model takes {self.max_length}"
            raise PromptTooLong(message).measuring(tokens, self.max_length)

    def _embed_ids(self, tokens: list[int]) -> Floats:
        import torch

        ids = torch.tensor([tokens], device=self._model.device)
        with torch.inference_mode():
            features = self._model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        vector: Floats = features["sentence_embedding"][0].float().cpu().numpy()
        return vector


def _load(files: EncoderFiles, settings: Settings) -> Any:
    import sentence_transformers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if settings.threads:
        torch.set_num_threads(settings.threads)
    kind = sentence_transformers.CrossEncoder if files.kind == "rerank" else sentence_transformers.SentenceTransformer
    options: dict[str, Any] = {
        "device": settings.device,
        "local_files_only": True,
        "model_kwargs": {"use_safetensors": True},
    }
    try:
        model: Any = kind(str(files.folder), **options)
    except Exception as error:  # each library that it rests on has errors of its own
        raise ModelError(f"cannot load {files.name}: {error!s:.600}") from None
    if files.kind == "rerank" and model.num_labels != 1:
        raise ModelError(f"{files.name} is a classifier with {model.num_labels} labels, and a reranker has one")
    return model.eval()


def shortened(vector: Floats, dimensions: int | None) -> Floats:
    """Its first numbers, at unit length."""
    if dimensions is not None and not 0 < dimensions <= len(vector):
        raise OptionError(f"dimensions must be from 1 to {len(vector)}, not {dimensions}")
    kept = vector[:dimensions]
    return kept / np.float32(max(float(np.linalg.norm(kept)), 1e-12))
