"""What a file in models/families declares. docs/models.md has a guide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from saguaro.json_types import JsonMapping
from saguaro.models.architecture import Architecture
from saguaro.models.config import Config
from saguaro.models.naming import Naming


class Sibling(NamedTuple):
    """A small model of the family, for draft="auto"."""

    name: str
    active_parameters: float


class GgufFile(NamedTuple):
    """What a family may need of a GGUF file to complete its config."""

    metadata: Config  # without the architecture's name in front of the keys
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors


@dataclass(frozen=True)
class Family:
    """All that the engine knows of one kind of model. Only the first two fields are required."""

    # The values of model_type in config.json, with those of multimodal checkpoints that hold such a text model.
    model_types: tuple[str, ...]
    # Turns a config into layers. It is given transformers' keys, even for a GGUF file.
    describe: Callable[[Config], Architecture]
    # What transformers assumes for keys that a config leaves out.
    defaults: JsonMapping = field(default_factory=dict)
    # Keys that published configs have and transformers ignores. They are never a reason to refuse a model.
    harmless: tuple[str, ...] = ()
    # The names of tensors in safetensors, where they differ from `naming.SAFETENSORS`.
    names: Naming = field(default_factory=dict)
    # The values of general.architecture in GGUF files. Without any, the family loads only from safetensors.
    gguf_architectures: tuple[str, ...] = ()
    # The names of tensors in GGUF, where they differ from their roles.
    gguf_names: Naming = field(default_factory=dict)
    # Takes a file and the config made of its usual metadata. Returns the keys to add or change.
    gguf_config: Callable[[GgufFile, JsonMapping], JsonMapping] = lambda file, common: {}
    # Further tokens that end a reply. They are needed because a GGUF file names only one.
    end_tokens: tuple[str, ...] = ()
    # Whether its files may hold the multi-token prediction head of models/heads/mtp.py.
    has_mtp: bool = False
    # The model that draft="auto" picks, by the size of the target's vocabulary.
    siblings: Mapping[int, Sibling] = field(default_factory=dict)
