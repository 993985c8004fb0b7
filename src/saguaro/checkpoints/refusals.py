"""Folders that hold an adapter, and not plain weights."""

from pathlib import Path

from saguaro.checkpoints.files import has_weights, read_json
from saguaro.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"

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
