"""Builds the tokenizer that a GGUF file's metadata describes, so that it gives llama.cpp's ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from saguaro.errors import ModelError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5

# A file only names its rule for cutting text into words. These are the patterns of each model's tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACING = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACING
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT4O = _TEKKEN.replace(r")|\p{N}|", rf"){_CONTRACTION}?|\p{{N}}{{1,3}}|")
_LLAMA3, _QWEN2 = (_WORDS.replace("DIGITS", digits) for digits in (r"\p{N}{1,3}", r"\p{N}"))
# Combining marks count as letters.
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


class _Splitting(NamedTuple):
    names: str  # all that llama.cpp knows it by
    patterns: list[str]  # applied in turn
    is_like_llama3: bool = False  # a BOS by default, and known words taken whole


_RULES = (
    _Splitting(
        "gpt-2 phi-2 jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert exaone4 "
        "mpt olmo jais trillion granite-docling",
        [_GPT2],
    ),
    _Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", [r"\p{N}", _GPT2]),
    _Splitting("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2", [_LLAMA3], True),
    _Splitting("smaug-bpe dbrx", [_LLAMA3]),
    _Splitting("qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open", [_QWEN2]),
    _Splitting("qwen35", [_QWEN35]),
    _Splitting("tekken pixtral", [_TEKKEN + _SPACING], True),
    _Splitting("gpt-4o llama4 kanana2 talkie minimax-m2", [_GPT4O + _SPACING]),
)
_SPLITTING = {name: rule for rule in _RULES for name in rule.names.split()}


def describe(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of transformers' PreTrainedTokenizerFast."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own.get("model") not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"the kind {own.get('model')!r} is not supported; use the model's safetensors")
    tokens: list[str] = own["tokens"]
    kinds = own.get("token_type") or [1] * len(tokens)
    # Unused tokens only pad the embedding.
    vocab = {text: token for token, text in enumerate(tokens) if kinds[token] != _UNUSED}
    core, starts_with_bos = _byte_level(own, vocab) if own["model"] == "gpt2" else (_sentencepiece(own, vocab), True)
    added = [
        (text, kind) for text, kind in zip(tokens, kinds, strict=True) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    core.add_tokens([AddedToken(text, normalized=False, special=kind != _USER_DEFINED) for text, kind in added])

    ids = {kind: own[f"{kind}_token_id"] for kind in ("bos", "eos") if f"{kind}_token_id" in own}
    # Early files of Gemma 4 wrongly say that it has none.
    if (own.get("add_bos_token", starts_with_bos) or own["model"] == "gemma4") and "bos" in ids:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        core.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: metadata[key] for name, key in keys.items() if key in metadata}
    return {
        "tokenizer_object": core,
        "chat_template": templates if "tool_use" in templates else templates.get("default"),
        **{f"{kind}_token": tokens[token] for kind, token in ids.items()},
    }


def table(metadata: Mapping[str, Any]) -> tuple[dict[int, str], frozenset[int], frozenset[int]]:
    """The tokens by id, those of them that are added, and those of the added ones that are control tokens."""
    tokens: list[str] = metadata["tokenizer.ggml.tokens"]
    kinds = list(enumerate(metadata.get("tokenizer.ggml.token_type") or [1] * len(tokens)))
    control = frozenset(token for token, kind in kinds if kind in (_UNKNOWN, _CONTROL))
    added = control | {token for token, kind in kinds if kind == _USER_DEFINED}
    return {token: tokens[token] for token, kind in kinds if kind != _UNUSED}, added, control


def _byte_level(own: Mapping[str, Any], vocab: dict[str, int]) -> tuple[Tokenizer, bool]:
    if own.get("pre") not in _SPLITTING:
        raise ModelError(
            f"the pre-tokenizer {own.get('pre')!r} is not supported; use a newer conversion or the model's safetensors"
        )
    _, patterns, like_llama3 = _SPLITTING[own["pre"]]
    core = Tokenizer(models.BPE(vocab, _merges(own), ignore_merges=like_llama3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    return core, like_llama3


def _sentencepiece(own: Mapping[str, Any], vocab: dict[str, int]) -> Tokenizer:
    core = Tokenizer(
        models.BPE(
            vocab, _merges(own) if own["model"] == "gemma4" else _merges_by_score(own, vocab), byte_fallback=True
        )
    )
    prefixed = bool(own.get("add_space_prefix", own["model"] == "llama"))
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    restore = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*restore, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return core


def _merges(own: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in own["merges"]]


def _merges_by_score(own: Mapping[str, Any], vocab: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token of the highest score, which is this list in order."""
    ranked = sorted(vocab, key=lambda text: -own["scores"][vocab[text]])
    cuts = ((text[:cut], text[cut:]) for text in ranked for cut in range(1, len(text)))
    return [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]
