"""Idefics3 and SmolVLM: an image is cut into square tiles, which a small copy of the whole follows."""

from typing import TYPE_CHECKING, Any

from saguaro.cancellation import checkpoint
from saguaro.json_types import JsonObject
from saguaro.vision.families import siglip
from saguaro.vision.family import Layout, Pixels, Projector, VisionFamily

if TYPE_CHECKING:
    from torch import Tensor

_BORDER = "<fake_token_around_image>"


class Idefics3(VisionFamily):
    model_types = ("idefics3", "smolvlm")
    processor = "Idefics3ImageProcessorPil"
    image_token = placeholder = "<image>"
    projector_types = ("idefics3",)
    gguf_names = (*siglip.NAMES, (r"^v\.", "vision_model."), (r"^mm\.model\.fc", "connector.modality_projection.proj"))

    def process(self, processor: Any, image: Any) -> Pixels:
        pixels: Pixels = processor([[image]], return_row_col_info=True, return_tensors="pt")
        return pixels

    def layout(self, pixels: Pixels) -> Layout:
        vision = self.config.vision_config
        length = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        rows, columns = int(pixels["rows"][0][0]), int(pixels["cols"][0][0])
        pieces: list[str | int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"{_BORDER}<row_{row}_col_{column}>", length]
            pieces.append("\n\n" if row == rows else "\n")
        return Layout([*pieces, f"{_BORDER}<global-img>", length, _BORDER])

    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        """One tile at a time, which keeps the tower's activations small enough for the processor's caches."""
        import torch

        parts = []
        for tile in pixels["pixel_values"][0].split(1):
            checkpoint()
            parts.append(model.connector(model.vision_model(pixel_values=tile).last_hidden_state)[0])
        return torch.cat(parts)

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        side = file.settings["image_size"]
        config = {
            "model_type": "idefics3",
            "vision_config": siglip.config_of(file),
            "scale_factor": file.settings["projector.scale_factor"],
        }
        sizes = {
            "size": {"longest_edge": file.settings.get("preproc_image_size", 4 * side)},
            "max_image_size": {"longest_edge": side},
        }
        return config, sizes | file.colours([0.5] * 3, [0.5] * 3)
