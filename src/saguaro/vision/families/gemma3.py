"""Gemma 3: every image becomes one square of rows, which all see each other."""

from typing import TYPE_CHECKING, Any

from saguaro.json_types import JsonObject
from saguaro.models.architecture import Architecture
from saguaro.vision.families import siglip
from saguaro.vision.family import Layout, Pixels, Projector, VisionFamily
from saguaro.vision.prompt import Rules

if TYPE_CHECKING:
    from torch import Tensor


class Gemma3(VisionFamily):
    model_types = ("gemma3",)
    processor = "Gemma3ImageProcessorPil"
    image_token = "<image_soft_token>"
    placeholder = "<start_of_image>"
    projector_types = ollama_architectures = ("gemma3",)
    gguf_names = (
        *siglip.NAMES,
        (r"^v\.", "vision_tower."),
        (r"^mm\.(mm_)?input_projection\.weight", "multi_modal_projector.mm_input_projection_weight"),
        (r"^mm\.(mm_)?soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    )

    def process(self, processor: Any, image: Any) -> Pixels:
        pixels: Pixels = processor([image], do_pan_and_scan=False, return_tensors="pt")
        return pixels

    def layout(self, pixels: Pixels) -> Layout:
        return Layout(["\n\n<start_of_image>", self.config.mm_tokens_per_image, "<end_of_image>\n\n"])

    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        rows: Tensor = model.get_image_features(pixels["pixel_values"]).pooler_output[0]
        return rows

    def rules(self, architecture: Architecture) -> Rules:
        return Rules(sees_ahead="everywhere")

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        norm = "multi_modal_projector.mm_soft_emb_norm.weight"
        file.tensors[norm] = file.tensors[norm].float() - 1
        side = file.settings["image_size"]
        rows_on_a_side = side // file.settings["patch_size"] // file.settings.get("projector.scale_factor", 4)
        config = {
            "model_type": "gemma3",
            "vision_config": siglip.config_of(file) | {"vision_use_head": False},
            "mm_tokens_per_image": rows_on_a_side**2,
        }
        return config, {"size": {"height": side, "width": side}} | file.colours([0.5] * 3, [0.5] * 3)
