"""What a file in vision/families declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models.architecture import Architecture
from saguaro.vision.prompt import Rules

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
# What an image processor gives for one image.
Pixels = Mapping[str, Any]


class Layout(NamedTuple):
    """What stands for an image in a prompt."""

    pieces: Sequence[str | int]  # each is text, or the length of a run of the image's rows
    columns: int = 0  # of the grid of rows, where positions have three axes


class Projector(NamedTuple):
    """A tower in a GGUF file."""

    settings: JsonMapping  # under llama.cpp's keys, without "clip." and "vision."
    text: JsonMapping  # those of the text model, without its architecture's name
    tensors: Tensors  # under the names of transformers, as far as `VisionFamily.gguf_names` gives them
    architecture: Architecture
    is_ollamas: bool

    def sizes(self) -> JsonObject:
        """Those that most of transformers' vision configs have."""
        return {
            "hidden_size": self.settings["embedding_length"],
            "num_hidden_layers": self.settings["block_count"],
            "num_attention_heads": self.settings["attention.head_count"],
            "patch_size": self.settings["patch_size"],
        }

    def colours(self, mean: Sequence[float], deviation: Sequence[float]) -> JsonObject:
        """How pixels are normalised. The arguments are for a file that does not say."""
        return {
            "image_mean": self.settings.get("image_mean", mean),
            "image_std": self.settings.get("image_std", deviation),
        }


class VisionFamily(ABC):
    model_types: ClassVar[tuple[str, ...]]
    processor: ClassVar[str]  # the class in transformers that works with Pillow
    image_token: ClassVar[str]  # at each of an image's positions
    placeholder: ClassVar[str]  # that a chat template writes for an image
    around: ClassVar[tuple[str, str]] = ("", "")  # what the family's templates write before and after that
    projector_types: ClassVar[tuple[str, ...]]  # in llama.cpp's files
    ollama_architectures: ClassVar[tuple[str, ...]] = ()
    # Replacements that turn the names in either kind of GGUF file into those of transformers. They apply in order.
    gguf_names: ClassVar[Sequence[tuple[str, str]]]

    def __init__(self, config: Any) -> None:
        """`config` is transformers' own, of the whole model."""
        self.config = config

    def processor_settings(self, stored: JsonMapping) -> JsonMapping:
        return stored

    def process(self, processor: Any, image: Any) -> Pixels:
        pixels: Pixels = processor([image], return_tensors="pt")
        return pixels

    @abstractmethod
    def layout(self, pixels: Pixels) -> Layout: ...

    @abstractmethod
    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        """A row for each of the image's positions."""

    def rules(self, architecture: Architecture) -> Rules:
        return Rules()

    @staticmethod
    @abstractmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        """The model's config and the processor's settings. It puts right any tensor that is stored otherwise."""
