"""Builds transformers' image processor and vision tower from a checkpoint's files, without its text model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights

from saguaro.arrays import Floats
from saguaro.checkpoints.checkpoint import Checkpoint, errors_about
from saguaro.checkpoints.entries import whole_tensor
from saguaro.checkpoints.files import read_json
from saguaro.checkpoints.gguf.header import read_header
from saguaro.checkpoints.towers import FolderTower
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.registry import bad_settings_explained
from saguaro.vision.families import gemma3, gemma4, idefics3, mistral3, qwen
from saguaro.vision.family import Layout, Pixels, Projector, Tensors, VisionFamily

FAMILIES = (idefics3.Idefics3, gemma3.Gemma3, gemma4.Gemma4, gemma4.Gemma4Unified, qwen.Qwen, mistral3.Mistral3)

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# The parts of transformers' model that are not the tower.
_OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")
# From the names in published safetensors to those in transformers' model.
_FOLDER_NAMES = (
    (r"^model\.", ""),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"^vision_embedder\.", "embed_vision."),
)
_UNIFIED_NAME = (r"^embed_vision\.embedding_projection", "embed_vision.multimodal_embedder.embedding_projection")


class _Parts(NamedTuple):
    family: type[VisionFamily]
    config: JsonMapping
    processor_settings: JsonMapping
    tensors: Tensors


class Tower:
    def __init__(self, checkpoint: Checkpoint, file: Path | None, device: str, has_bfloat16: bool) -> None:
        """`file` has the tower of a GGUF model. Without `has_bfloat16`, weights of that type are widened."""
        with errors_about(f"the vision tower of {checkpoint.name}"), bad_settings_explained():
            if isinstance(checkpoint.tower, FolderTower):
                parts = _from_folder(checkpoint.tower)
            else:
                assert file is not None
                parts = _from_gguf(file, checkpoint)
            is_narrow = has_bfloat16 and any(tensor.dtype == torch.bfloat16 for tensor in parts.tensors.values())
            self._dtype = torch.bfloat16 if is_narrow else torch.float32
            self._device = device
            self.family = parts.family(transformers.AutoConfig.for_model(**parts.config))
            self.rules = self.family.rules(checkpoint.architecture)
            processor = getattr(transformers, self.family.processor)
            self._processor = processor.from_dict(dict(self.family.processor_settings(parts.processor_settings)))
            self._model = _model(self.family.config, parts.tensors, self._dtype).to(device)

    def process(self, image: Any) -> tuple[Pixels, Layout]:
        pixels = self.family.process(self._processor, image)
        return pixels, self.family.layout(pixels)

    def features(self, pixels: Pixels) -> Floats:
        def placed(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(self._device, self._dtype if value.is_floating_point() else None)

        with torch.inference_mode():
            rows = self.family.features(self._model, {name: placed(value) for name, value in pixels.items()})
        return rows.float().cpu().numpy()


def _model(config: Any, tensors: Tensors, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModel.from_config(config, dtype=dtype)
    for name in _OTHER_PARTS:
        setattr(model, name, None)
    weights = {}
    for name, empty in model.state_dict().items():
        if name not in tensors or not tensors[name].is_floating_point() or tensors[name].numel() != empty.numel():
            raise ModelError(f"it has no tensor {name} of the shape {tuple(empty.shape)}; is it this model's?")
        weights[name] = tensors[name].reshape(empty.shape).to(dtype).contiguous()
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _from_folder(tower: FolderTower) -> _Parts:
    kind = tower.config.get("model_type")
    family = next((family for family in FAMILIES if kind in family.model_types), None)
    if family is None:
        raise ModelError(f"images are not supported in the architecture {kind!r}")
    if tower.repository:
        tower.repository.fetch_any(tower.folder, _PROCESSOR_FILES)
    older, newer = (read_json(path) if (path := tower.folder / name).exists() else {} for name in _PROCESSOR_FILES)
    if not (settings := newer.get("image_processor") or older):
        raise ModelError(f"{tower.folder} has no {_PROCESSOR_FILES[0]}; the processor's save_pretrained writes one")
    names = (*_FOLDER_NAMES, *[_UNIFIED_NAME] * (family is gemma4.Gemma4Unified))
    tensors = {}
    for key, entry in tower.entries().items():
        name = _renamed(key, names)
        if not name.startswith((*_OTHER_PARTS, "lm_head", "mtp")):
            if entry.type.is_quantized:
                raise ModelError(f"its tensor {key} is quantised, and in safetensors only 16 and 32 bits are read")
            tensors[name] = whole_tensor(entry)
    return _Parts(family, tower.config, settings, tensors)


def _from_gguf(path: Path, checkpoint: Checkpoint) -> _Parts:
    metadata, entries = read_header(path)
    kind = metadata.get("general.architecture")
    is_ollamas = kind != "clip"
    settings = _under(metadata, f"{kind}.") | _under(metadata, f"{kind}.vision.")
    wanted = kind if is_ollamas else settings.get("projector_type")
    named = (own for own in FAMILIES if wanted in (own.ollama_architectures if is_ollamas else own.projector_types))
    if (family := next(named, None)) is None:
        raise ModelError(f"{path.name} has a tower of the kind {wanted!r}, which is not supported")
    hidden = checkpoint.architecture.hidden
    if settings.get("projection_dim", hidden) != hidden:
        raise ModelError(f"{path.name} is for a model of width {settings['projection_dim']}, and this one has {hidden}")
    tensors = {}
    for key, entry in entries.items():
        if key.startswith(("v.", "mm.")):
            entry.type.check(key)
            tensors[_renamed(key, family.gguf_names)] = whole_tensor(entry)
    text = read_header(checkpoint.location).metadata
    text = _under(text, f"{text.get('general.architecture')}.")
    config, processor_settings = family.from_gguf(
        Projector(settings, text, tensors, checkpoint.architecture, is_ollamas)
    )
    # The tower's last matrix takes its width from the text model, of which nothing else is used.
    config["text_config"] = {
        "hidden_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        **config.get("text_config", {}),
    }
    return _Parts(family, config, processor_settings, tensors)


def _under(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _renamed(name: str, replacements: Any) -> str:
    for pattern, replacement in replacements:
        name = re.sub(pattern, replacement, name)
    return name
