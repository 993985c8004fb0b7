"""How the files of Ollama's library and converter differ from llama.cpp's. All other code sees llama.cpp's layout.

The facts are those of Ollama's compatibility layer (llama/compat), its converter, and the engine that it had before.
Not every file has every difference. Images, sound and MTP heads lie in the same file, and the decoder passes them by.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.gguf import chat_templates
from saguaro.checkpoints.gguf.header import Header
from saguaro.checkpoints.gguf.views import AlternateRows, PlusOne, Stack
from saguaro.checkpoints.number_types import SAFETENSORS_MXFP4, gguf_type
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping, JsonObject

Entries = dict[str, Entry]
# Changes the settings or the tensors in place. The keys have no architecture's name in front.
Repair = Callable[[JsonObject, Entries], None]

_PRE = "tokenizer.ggml.pre"
_TOKENS = "tokenizer.ggml.tokens"
_TYPES = "tokenizer.ggml.token_type"
_SCORES = "tokenizer.ggml.scores"
_TEMPLATE = "tokenizer.chat_template"
# The values of token_type.
_NORMAL, _USER_DEFINED, _UNUSED = 1, 4, 5


@dataclass(frozen=True)
class Differences:
    """They are undone in the order of these fields."""

    # Whether a file is Ollama's. It is needed only where undoing a difference would harm one of llama.cpp's.
    applies: Callable[[JsonMapping, Entries], bool] = lambda settings, entries: True
    architecture: str | None = None  # llama.cpp's name for it
    keys: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's name for each of Ollama's
    irrelevant: tuple[str, ...] = ()  # the starts of keys that change nothing in text
    assumed: JsonMapping = field(default_factory=dict)  # keys that llama.cpp lacks, and the value that it assumes
    missing: JsonMapping = field(default_factory=dict)  # for keys that are absent, zero, empty or "default"
    wrong: JsonMapping = field(default_factory=dict)  # the right values, whatever the file says
    tensors: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's for each end of a tensor's name
    repairs: tuple[Repair, ...] = ()  # for what depends on the file


def _have_one_for_each_token(settings: JsonMapping, *keys: str) -> bool:
    """A damaged vocabulary is left as it is, for the tokenizer to say what is wrong with it."""
    lists = [settings.get(key) for key in (_TOKENS, *keys)]
    return all(isinstance(one, list) and len(one) == len(settings[_TOKENS]) for one in lists)


def _unused_padding(settings: JsonObject, entries: Entries) -> None:
    """The tokens that pad the embedding are marked as added ones, so that the text [PAD0] would become one."""
    if _have_one_for_each_token(settings, _TYPES) and _USER_DEFINED in settings[_TYPES]:
        settings[_TYPES] = [
            _UNUSED if kind == _USER_DEFINED and re.fullmatch(r"\[PAD\d+\]", text) else kind
            for text, kind in zip(settings[_TOKENS], settings[_TYPES], strict=True)
        ]


def _llama3_tokenizer(settings: JsonObject, entries: Entries) -> None:
    """Early files name no splitting rule, and end a text where they should end a turn."""
    tokens = settings[_TOKENS] if _have_one_for_each_token(settings) else []
    if "<|start_header_id|>" in tokens and "<|eot_id|>" in tokens and settings.get(_PRE) in (None, "", "default"):
        settings[_PRE] = "llama-bpe"
        settings["tokenizer.ggml.eos_token_id"] = tokens.index("<|eot_id|>")


def _is_ollamas_gemma3(settings: JsonMapping, entries: Entries) -> bool:
    marks = ("mm.", "vision.", "rope.global.", "rope.local.", "tokenizer.ggml.add_padding", "tokenizer.ggml.add_unk")
    return (
        any(key.startswith(marks) for key in settings)
        or any(name.startswith(("v.", "mm.")) for name in entries)
        or "attention.layer_norm_rms_epsilon" not in settings
    )


def _gemma3_arithmetic(settings: JsonObject, entries: Entries) -> None:
    """The 4B, 12B and 27B lack their rope's scaling. Text-only files have Gemma 2's cap, and Gemma 3 has none."""
    is_large = settings["block_count"] in (34, 48, 62)
    if is_large or settings["context_length"] >= 131072:
        settings.setdefault("rope.scaling.type", "linear")
        settings.setdefault("rope.scaling.factor", 8.0)
    is_googles = is_large or settings["block_count"] in (18, 26)
    if is_googles and settings.get("final_logit_softcapping") == 30:
        del settings["final_logit_softcapping"]


def _gemma3_vocabulary(settings: JsonObject, entries: Entries) -> None:
    """The image's token may have no row in the embedding. Tags that are matched whole are marked as ordinary."""
    if not _have_one_for_each_token(settings, _SCORES, _TYPES):
        return
    rows = entries["token_embd.weight"].shape[0]
    for key in (_TOKENS, _SCORES, _TYPES):
        settings[key] = settings[key][:rows]
    # SentencePiece gives such a token a score of 0, and those that it has learnt less.
    settings[_TYPES] = [
        _USER_DEFINED if (kind, score) == (_NORMAL, 0) and re.fullmatch(r"</?[a-z]\w*>|\n+|\t+", text) else kind
        for text, score, kind in zip(settings[_TOKENS], settings[_SCORES], settings[_TYPES], strict=True)
    ]


def _gemma4_template(settings: JsonObject, entries: Entries) -> None:
    is_small = bool(settings.get("embedding_length_per_layer_input"))
    settings.setdefault(_TEMPLATE, chat_templates.GEMMA4_SMALL if is_small else chat_templates.GEMMA4_LARGE)


def _heads_by_layer(settings: JsonObject, entries: Entries) -> None:
    """The KV heads are listed for each layer, and a recurrent one has none."""
    if isinstance(heads := settings.get("attention.head_count_kv"), list):
        settings["attention.head_count_kv"] = max(heads)
        if 0 in heads:
            settings.setdefault("attention.recurrent_layers", [count == 0 for count in heads])


_MTP_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    "shared_head.norm": "nextn.shared_head_norm",
}


def _mtp_as_last_block(settings: JsonObject, entries: Entries) -> None:
    """The MTP head is as in safetensors: under mtp, with its experts one by one, and no 1 added to its norms."""
    if "mtp.fc.weight" not in entries or any(".nextn." in name for name in entries):
        return
    head = {name.removeprefix("mtp."): entries.pop(name) for name in list(entries) if name.startswith("mtp.")}
    for part in ("gate", "up", "down"):
        if f"layers.0.mlp.experts.0.{part}_proj.weight" in head:
            names = (f"layers.0.mlp.experts.{expert}.{part}_proj.weight" for expert in range(settings["expert_count"]))
            head[f"layers.0.ffn_{part}_exps.weight"] = Stack.of([head.pop(name) for name in names])
    block = settings["block_count"] - settings.get("nextn_predict_layers", 0)
    for name, entry in head.items():
        role, _, kind = name.removeprefix("layers.0.").rpartition(".")
        role = _MTP_NAMES.get(role, role)
        entries[f"blk.{block}.{role}.{kind}"] = PlusOne.of(entry) if role.endswith("norm") else entry


def _gpt_oss_experts(settings: JsonObject, entries: Entries) -> None:
    """The first files have the gate's and the up rows in turns, and MXFP4 as in safetensors, under the number 4."""
    for name, entry in list(entries.items()):
        if entry.type == gguf_type(4):
            entries[name] = replace(entry, type=SAFETENSORS_MXFP4)
        if ".ffn_gate_up_exps." in name:
            whole = entries.pop(name)
            entries[name.replace("gate_up", "gate")] = AlternateRows.of(whole, first=0)
            entries[name.replace("gate_up", "up")] = AlternateRows.of(whole, first=1)


def _units_from(name: str) -> Repair:
    """The width of the MLP may be wrong or absent, so it is taken from that tensor."""

    def repair(settings: JsonObject, entries: Entries) -> None:
        if name in entries:
            settings["feed_forward_length"] = entries[name].shape[-2]

    return repair


_IN_ALL = Differences(
    keys={
        "attention.head_dim": "rope.dimension_count",  # the file's own count assumes heads that share out the width
        "norm_top_k_prob": "expert_weights_norm",
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
    irrelevant=("vision", "audio", "mm.", "mm_", "image_token", "spatial_merge_size", "mrope_", "rope.mrope_"),
    assumed={"rope.scaling.mscale": 1.0, "ssm.v_head_reordered": True},
    tensors={
        ".ssm_dt": ".ssm_dt.bias",
        ".exp_probs_b": ".exp_probs_b.bias",
        ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
    },
    repairs=(_unused_padding,),
)
_QWEN3_5 = Differences(repairs=(_heads_by_layer, _mtp_as_last_block))
_LFM2 = Differences(
    applies=lambda settings, entries: "output_norm.weight" in entries or settings.get(_PRE) == "default",
    wrong={_PRE: "lfm2", "tokenizer.ggml.add_bos_token": True},
    tensors={"output_norm.weight": "token_embd_norm.weight"},
    repairs=(_units_from("blk.0.ffn_gate.weight"),),
)
_LLAMA = Differences(repairs=(_llama3_tokenizer,))
_GEMMA3 = Differences(
    applies=_is_ollamas_gemma3,
    missing={
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
        _TEMPLATE: chat_templates.GEMMA3,
    },
    repairs=(_gemma3_arithmetic, _gemma3_vocabulary),
)
_GEMMA4 = Differences(
    applies=lambda settings, entries: settings.get("tokenizer.ggml.model") == "llama",
    wrong={"tokenizer.ggml.model": "gemma4"},
    repairs=(_gemma4_template,),
)
_GPT_OSS = Differences(
    architecture="gpt-oss",
    missing={"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096},
    wrong={_PRE: "gpt-4o"},
    tensors={
        ".attn_out.weight": ".attn_output.weight",
        ".attn_out.bias": ".attn_output.bias",
        ".attn_sinks": ".attn_sinks.weight",
        ".ffn_norm.weight": ".post_attention_norm.weight",
    },
    repairs=(_gpt_oss_experts, _units_from("blk.0.ffn_gate_exps.weight")),
)
_BY_ARCHITECTURE = {
    "llama": _LLAMA,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gptoss": _GPT_OSS,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "mistral3": Differences(missing={_PRE: "tekken"}),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
}


def in_llama_cpp_layout(header: Header) -> Header:
    """The same model as llama.cpp's converter would have written it. One of its files is left as it is."""
    kind = header.metadata.get("general.architecture")
    others = {key: value for key, value in header.metadata.items() if not key.startswith((f"{kind}.", "tokenizer."))}
    settings = {key.removeprefix(f"{kind}."): value for key, value in header.metadata.items() if key not in others}
    entries = dict(header.entries)
    for differences in (_BY_ARCHITECTURE.get(str(kind), Differences()), _IN_ALL):
        if differences.applies(settings, entries):
            kind = differences.architecture or kind
            settings = _mended_settings(settings, differences)
            entries = {_renamed(name, differences.tensors): entry for name, entry in entries.items()}
            for repair in differences.repairs:
                repair(settings, entries)
    own = {key if key.startswith("tokenizer.") else f"{kind}.{key}": value for key, value in settings.items()}
    return Header(others | own | {"general.architecture": kind}, entries)


def _mended_settings(given: JsonMapping, differences: Differences) -> JsonObject:
    settings = {key: value for key, value in given.items() if not key.startswith(differences.irrelevant)}
    for theirs, ours in differences.keys.items():
        if theirs in settings:
            settings[ours] = settings.pop(theirs)
    for key, assumed in differences.assumed.items():
        if (value := settings.pop(key, assumed)) != assumed:
            raise ModelError(f"{key} = {value!r} is not supported")
    for key, value in differences.missing.items():
        if settings.get(key) in (None, 0, "", "default"):
            settings[key] = value
    return settings | dict(differences.wrong)


def _renamed(name: str, endings: Mapping[str, str]) -> str:
    for theirs, ours in endings.items():
        if name == theirs or (theirs.startswith(".") and name.endswith(theirs)):
            return name.removesuffix(theirs) + ours
    return name
