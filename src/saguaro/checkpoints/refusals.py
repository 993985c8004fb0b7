"""Folders that hold something else than plain weights: an adapter, or a quantised format that is not read."""

from pathlib import Path

from saguaro.checkpoints.files import has_weights, read_json
from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonMapping

ADAPTER_CONFIG = "adapter_config.json"
# NVIDIA's ModelOpt may say only here that it has quantised a model.
MODELOPT_CONFIG = "hf_quant_config.json"

# transformers cannot save a model that it has loaded with an adapter, so it is shown links to the other files.
_BASE_WITHOUT_ADAPTER = [
    "import os, shutil, tempfile",
    'others = dict(ignore=shutil.ignore_patterns("adapter_*"), copy_function=os.symlink)',
    'base = shutil.copytree(adapter, tempfile.mkdtemp() + "/base", **others)',
]


def refuse_adapter(name: str, folder: Path, is_on_hub: bool) -> None:
    """transformers applies an adapter that lies beside the weights, so those alone are not the model."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    has_base = (folder / "config.json").exists() and (is_on_hub or has_weights(folder))
    # A merged model may keep the adapter's config. On the hub, the adapter's weights have not been fetched.
    if has_base and not is_on_hub and not any(folder.glob("adapter_model.*")):
        return
    if is_on_hub:
        lines = ["from huggingface_hub import snapshot_download", f"adapter = snapshot_download({name!r})"]
    else:
        lines = [f"adapter = {str(folder)!r}"]
    if has_base:
        lines += _BASE_WITHOUT_ADAPTER
    else:
        lines += [f"base = {read_json(folder / ADAPTER_CONFIG).get('base_model_name_or_path') or 'BASE'!r}"]
    tokenizer = "adapter" if (folder / "tokenizer.json").exists() else "base"
    lines += [
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast",
        "model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)",
        'model.merge_and_unload().save_pretrained("merged")',
        f'PreTrainedTokenizerFast.from_pretrained({tokenizer}).save_pretrained("merged")',
    ]
    holds = "a LoRA adapter beside its base weights" if has_base else "only a LoRA adapter"
    raise ModelError(
        f"{name} holds {holds}, and adapters are not applied. Merge the two in Python, and run the folder merged:\n"
        + "\n".join(lines)
    )


def has_mxfp4(folder: Path, config: JsonMapping) -> bool:
    """Refuses every other way in which a checkpoint can be quantised."""
    text = config.get("text_config")
    described = config.get("quantization_config") or config.get("quantization")
    if not described and isinstance(text, dict):
        described = text.get("quantization_config")
    if not described and (folder / MODELOPT_CONFIG).exists():
        modelopt = read_json(folder / MODELOPT_CONFIG)
        described = modelopt.get("quantization", modelopt)
        # It may have quantised only the KV cache.
        described = described if isinstance(described, dict) and described.get("quant_algo") else None
    if described and (method := _method(described)) != "mxfp4":
        raise ModelError(
            f"the checkpoint is already quantised, as {method:.60}, which is not supported; use a GGUF of the model, "
            "or a 16-bit release, if it has one, with the quantization option"
        )
    return bool(described)


def _method(described: Json) -> str:
    if not isinstance(described, dict):
        return str(described)
    names = [str(described[key]) for key in ("quant_method", "quant_algo") if described.get(key)]
    if names:
        return " ".join(names)
    return "mlx" if {"bits", "group_size"} <= described.keys() else "a format that its config does not name"
