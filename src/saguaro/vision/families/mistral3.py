"""Mistral 3: an image is read line by line, with a token after each line."""

from typing import TYPE_CHECKING, Any

from saguaro.json_types import JsonMapping, JsonObject
from saguaro.vision.family import Layout, Pixels, Projector, VisionFamily

if TYPE_CHECKING:
    from torch import Tensor

# Those of CLIP.
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Mistral3(VisionFamily):
    model_types = ollama_architectures = ("mistral3",)
    processor = "PixtralImageProcessorPil"
    image_token = placeholder = "[IMG]"
    projector_types = ("pixtral",)
    gguf_names = (
        (r"^v\.patch_embd", "v.patch_conv"),
        (r"^v\.(pre_ln|encoder_norm)", "v.ln_pre"),
        (r"^v\.blk", "v.transformer.layers"),
        (r"\.(ln1|attn_norm)", ".attention_norm"),
        (r"\.ln2", ".ffn_norm"),
        (r"\.attn_([qkvo])(ut|utput)?\.", r".attention.\1_proj."),
        (r"\.ffn_(gate|up|down)", r".feed_forward.\1_proj"),
        (r"^v\.", "vision_tower."),
        (r"^mm\.([12])", r"mm.linear_\1"),
        (r"^mm\.input_norm", "mm.norm"),
        (r"^mm\.patch_merger\.weight", "mm.patch_merger.merging_layer.weight"),
        (r"^mm\.", "multi_modal_projector."),
    )

    def processor_settings(self, stored: JsonMapping) -> JsonMapping:
        return {**stored, "patch_size": self._side}

    def layout(self, pixels: Pixels) -> Layout:
        rows, columns = (int(size) // self._side for size in pixels["image_sizes"][0])
        lines: list[str | int] = [columns, "[IMG_BREAK]"] * rows
        return Layout([*lines[:-1], "[IMG_END]"])

    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        rows: Tensor = model.get_image_features(pixels["pixel_values"], pixels["image_sizes"]).pooler_output[0]
        return rows

    @property
    def _side(self) -> int:
        """Of the square of pixels that becomes one row."""
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        settings, tensors = file.settings, file.tensors
        heads = settings["attention.head_count"]
        # llama.cpp orders these rows for a rope that turns neighbouring dimensions.
        for name in tensors:
            if name.endswith(("q_proj.weight", "k_proj.weight")) and not file.is_ollamas:
                tensors[name] = tensors[name].unflatten(0, (heads, -1, 2)).transpose(1, 2)
        vision = file.sizes() | {
            "intermediate_size": settings["feed_forward_length"],
            "image_size": settings["image_size"],
            "hidden_act": "gelu" if settings.get("use_gelu") else "silu",
        }
        config = {
            "model_type": "mistral3",
            "vision_config": vision,
            "text_config": {"rms_norm_eps": file.architecture.eps},
            "spatial_merge_size": settings.get("spatial_merge_size") or file.text.get("spatial_merge_size", 2),
            "multimodal_projector_bias": "multi_modal_projector.linear_1.bias" in tensors,
        }
        return config, {"size": {"longest_edge": settings["image_size"]}} | file.colours(_MEAN, _DEVIATION)
