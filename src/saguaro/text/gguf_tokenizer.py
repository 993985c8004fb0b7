"""Builds the tokenizer that a GGUF file's metadata describes, so that it gives llama.cpp's ids."""

from typing import NamedTuple

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping, JsonObject

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# The values of token_type.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# In characters. Finding the merges that make a token takes the square of its length.
_LONGEST_TOKEN = 4096

# A file only names its rule for cutting text into words. These are the patterns of each model's tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACING = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACING
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|"
TEKKEN = _TEKKEN + _SPACING
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT4O = _TEKKEN.replace(r")|\p{N}|", rf"){_CONTRACTION}?|\p{{N}}{{1,3}}|")
_LLAMA3, _QWEN2 = (_WORDS.replace("DIGITS", digits) for digits in (r"\p{N}{1,3}", r"\p{N}"))
# Combining marks count as letters.
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


class _Splitting(NamedTuple):
    names: str  # every name that llama.cpp knows this rule by, with spaces between
    patterns: list[str]  # applied in turn
    is_like_llama3: bool = False  # a BOS by default, and known words taken whole


_RULES = (
    _Splitting(
        "gpt-2 phi-2 jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert exaone4 "
        "mpt olmo jais trillion granite-docling",
        [_GPT2],
    ),
    _Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", [r"\p{N}", _GPT2]),
    _Splitting(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2", [_LLAMA3], is_like_llama3=True
    ),
    _Splitting("smaug-bpe dbrx", [_LLAMA3]),
    _Splitting("qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open", [_QWEN2]),
    _Splitting("qwen35", [_QWEN35]),
    _Splitting("tekken pixtral", [TEKKEN], is_like_llama3=True),
    _Splitting("gpt-4o llama4 kanana2 talkie minimax-m2", [_GPT4O + _SPACING]),
)
_SPLITTING = {name: rule for rule in _RULES for name in rule.names.split()}


class _Settings(msgspec.Struct):
    """The keys under `tokenizer.ggml`."""

    model: str
    tokens: list[str]
    token_type: list[int] = []  # for each token
    scores: list[float] = []  # for each token of SentencePiece
    merges: list[str] | None = None
    pre: str | None = None
    bos_token_id: int = -1  # a negative id stands for none
    eos_token_id: int = -1
    add_bos_token: bool | int | None = None
    add_space_prefix: bool | int | None = None


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ModelError(f"its metadata is damaged: {fault}; use another conversion of the model")


def _read(metadata: JsonMapping) -> _Settings:
    given = {
        name: metadata[key] for name in _Settings.__struct_fields__ if (key := f"tokenizer.ggml.{name}") in metadata
    }
    try:
        settings = msgspec.convert(given, _Settings)
    except msgspec.ValidationError as error:
        raise ModelError(f"tokenizer.ggml has a missing or bad setting: {error}; use the model's safetensors") from None
    settings.token_type = settings.token_type or [_NORMAL] * len(settings.tokens)
    _require(len(settings.token_type) == len(settings.tokens), "there is not one type for each token")
    _require(
        max(map(len, settings.tokens), default=0) <= _LONGEST_TOKEN, f"a token has over {_LONGEST_TOKEN} characters"
    )
    return settings


def describe(metadata: JsonMapping) -> JsonObject:
    """The arguments of transformers' PreTrainedTokenizerFast."""
    if (model := metadata.get("tokenizer.ggml.model")) not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"the kind {model!r:.100} is not supported; use the model's safetensors")
    settings = _read(metadata)
    tokens = settings.tokens
    kinds = settings.token_type
    # Unused tokens only pad the embedding.
    vocab = {text: token for token, text in enumerate(tokens) if kinds[token] != _UNUSED}
    if model == "gpt2":
        core, starts_with_bos = _byte_level(settings, vocab)
        if metadata.get("tokenizer.ggml.normalizer.nfc"):
            core.normalizer = normalizers.NFC()
    else:
        core = _sentencepiece(settings, vocab)
        starts_with_bos = True
    added = [
        (text, kind) for text, kind in zip(tokens, kinds, strict=True) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    core.add_tokens([AddedToken(text, normalized=False, special=kind != _USER_DEFINED) for text, kind in added])

    ids = {
        kind: token for kind, token in (("bos", settings.bos_token_id), ("eos", settings.eos_token_id)) if token >= 0
    }
    for kind, token in ids.items():
        _require(token < len(tokens), f"{kind}_token_id is outside the vocabulary")
    if settings.add_bos_token is not None:
        starts_with_bos = bool(settings.add_bos_token)
    # Early files of Gemma 4 wrongly say that no BOS token is added.
    if (starts_with_bos or model == "gemma4") and "bos" in ids:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        core.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: metadata[key] for name, key in keys.items() if key in metadata}
    _require(all(isinstance(template, str) for template in templates.values()), "a chat template is no text")
    return {
        "tokenizer_object": core,
        "chat_template": templates if "tool_use" in templates else templates.get("default"),
        **{f"{kind}_token": tokens[token] for kind, token in ids.items()},
    }


def table(metadata: JsonMapping) -> tuple[dict[int, str], frozenset[int], frozenset[int]]:
    """The tokens by id, those of them that are added, and those of the added ones that are control tokens."""
    settings = _read(metadata)
    kinds = list(enumerate(settings.token_type))
    control = frozenset(token for token, kind in kinds if kind in (_UNKNOWN, _CONTROL))
    added = control | {token for token, kind in kinds if kind == _USER_DEFINED}
    return {token: settings.tokens[token] for token, kind in kinds if kind != _UNUSED}, added, control


def _byte_level(settings: _Settings, vocab: dict[str, int]) -> tuple[Tokenizer, bool]:
    if settings.pre not in _SPLITTING:
        raise ModelError(
            f"the pre-tokenizer {settings.pre!r:.100} is not supported; "
            "use a newer conversion or the model's safetensors"
        )
    _, patterns, like_llama3 = _SPLITTING[settings.pre]
    core = Tokenizer(models.BPE(vocab, _merges(settings, vocab), ignore_merges=like_llama3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    return core, like_llama3


def _sentencepiece(settings: _Settings, vocab: dict[str, int]) -> Tokenizer:
    merges = _merges(settings, vocab) if settings.model == "gemma4" else _merges_by_score(settings, vocab)
    core = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    adds_space = settings.model == "llama" if settings.add_space_prefix is None else settings.add_space_prefix
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    core.normalizer = normalizers.Sequence(normalizing)
    core.decoder = decoders.Sequence(decoding)
    return core


def _merges(settings: _Settings, vocab: dict[str, int]) -> list[tuple[str, str]]:
    _require(settings.merges is not None, "it has no merges")
    merges = [merge.partition(" ")[::2] for merge in settings.merges or []]
    # The tokenizers package may panic on such a merge, which no `except Exception` catches.
    are_known = all(left in vocab and right in vocab and left + right in vocab for left, right in merges)
    _require(are_known, "a merge joins or makes a token that is not in the vocabulary")
    return merges


def _merges_by_score(settings: _Settings, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token of the highest score, which is this list in order."""
    _require(len(settings.scores) >= len(settings.tokens), "there is not a score for each token")
    ranked = sorted(vocab, key=lambda text: -settings.scores[vocab[text]])
    cuts = ((text[:cut], text[cut:]) for text in ranked for cut in range(1, len(text)))
    return [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]
