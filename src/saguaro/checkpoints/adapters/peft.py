"""An adapter as peft saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from pathlib import Path

from saguaro.checkpoints import hub
from saguaro.checkpoints.adapter import Adapter, Change, matched
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_weights, read_json
from saguaro.checkpoints.folder import ROOTS, prefix_under, safetensors_entries
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.naming import SAFETENSORS
from saguaro.models.registry import bad_settings_explained

_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight|weight)",
)
_TOWER = re.compile(
    r"(model\.)?(vision_|visual\.|multi_modal_projector|connector|embed_vision|embed_audio|audio_tower)"
)
# These make it something other than plain LoRA. So does any key that starts with use_, but for use_rslora.
_NOT_BUILT = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# These ways to start an adapter leave the base as it was. Others, such as PiSSA, change its weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# A repository's name may end in these and still hold the same model.
_COPY = re.compile(
    r"([-_.](gguf|awq|gptq|bnb|unsloth|hf|fp8|nvfp4|dynamic|bf16|fp16|int\d|\dbit|w\d+a\d+|quantized))+$"
)


def is_adapter_folder(folder: Path, is_on_hub: bool) -> bool:
    """A merged model may keep the adapter's config, but not its weights. Those on the hub have not been fetched."""
    return (folder / ADAPTER_CONFIG).exists() and (
        is_on_hub or any(folder.glob("adapter_model.*")) or not has_own_base(folder, is_on_hub)
    )


def has_own_base(folder: Path, is_on_hub: bool) -> bool:
    return (folder / "config.json").exists() and (is_on_hub or has_weights(folder))


def base_name(folder: Path) -> str | None:
    name = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    return name if name and isinstance(name, str) else None


def check_config(folder: Path) -> JsonMapping:
    config = read_json(folder / ADAPTER_CONFIG)
    refused = {key: value for key, value in config.items() if value and (key in _NOT_BUILT or key.startswith("use_"))}
    refused.pop("use_rslora", None)
    for key, allowed in (("peft_type", ["LORA"]), ("bias", ["none", None]), ("init_lora_weights", _PLAIN_STARTS)):
        if config.get(key) not in allowed:
            refused[key] = config.get(key)
    if refused:
        named = ", ".join(f"{key} = {value!r:.40}" for key, value in refused.items())
        raise ModelError(f"only plain LoRA is supported, and this adapter has {named}; merge it with merge_and_unload")
    return config


def check_base(folder: Path, base: Checkpoint) -> None:
    """Models of one shape can be told apart only by their names on the hub."""
    names = [base_name(folder) or "", base.name]
    ids = [hub.ID.fullmatch(name) for name in names if "/" in name and not Path(name).exists()]
    models = [_COPY.sub("", found[1].partition("/")[2].lower()).removeprefix("meta-") for found in ids if found]
    if len(models) == 2 and not (models[0].endswith(models[1]) or models[1].endswith(models[0])):
        raise ModelError(
            f"it is for another base, {names[0]}, and not for {base.name}; "
            f"if those are one model, take base_model_name_or_path out of its {ADAPTER_CONFIG}"
        )


def open_peft(name: str, folder: Path, base: Checkpoint) -> Adapter:
    config = check_config(folder)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise ModelError(f"{folder} has no {ADAPTER_WEIGHTS}; pickles such as .bin are never read, so save it again")
    stored: dict[str, Change] = {}
    changes_tower = False
    for key, entry in safetensors_entries(folder / ADAPTER_WEIGHTS).items():
        if (found := _KEY.fullmatch(key)) is None:
            raise ModelError(f"it holds the tensor {key}, which is no part of plain LoRA")
        module, part = found.groups()
        if _TOWER.match(module):
            changes_tower = True
            continue
        change = stored.get(f"{module}.weight", Change())
        if part.startswith(("lora_A", "lora_embedding_A")):
            with bad_settings_explained():
                scale = _scale(config, module, entry.shape[0])
            change = change._replace(down=entry, scale=scale, is_down_transposed="embedding" in part)
        elif part.startswith("lora_"):
            change = change._replace(up=entry)
        else:
            change = change._replace(replacement=entry)
        stored[f"{module}.weight"] = change
    root = next((root for root in ROOTS[::-1] if any(key.startswith(root) for key in stored)), ROOTS[0])
    changes, index = matched(base.architecture, stored, {**SAFETENSORS, **base.family.names}, prefix_under(root))
    paths = [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]
    return Adapter(name, paths, base.architecture, changes, index, changes_tower)


def _scale(config: JsonMapping, module: str, rank: int) -> float:
    """The rank is that of the stored matrix, which `rank_pattern` has set."""
    patterns = config.get("alpha_pattern") or {}
    try:
        fitting = [alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
    except re.error as error:
        raise ValueError(f"alpha_pattern: {error}") from None
    alpha = float(fitting[0] if fitting else config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
