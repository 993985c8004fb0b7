"""Gemma 4: an image keeps its proportions. In the larger models, its rows see each other in the windowed layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models.architecture import Architecture
from saguaro.vision.family import Layout, Pixels, Projector, Tensors, VisionFamily
from saguaro.vision.prompt import Rules

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_POOLING = 3


class Gemma4(VisionFamily):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    processor = "Gemma4ImageProcessorPil"
    image_token = placeholder = "<|image|>"
    projector_types: ClassVar[tuple[str, ...]] = ("gemma4v",)
    ollama_architectures: ClassVar[tuple[str, ...]] = ("gemma4",)
    gguf_names: ClassVar[Sequence[tuple[str, str]]] = (
        (r"^v\.patch_embd", "v.patch_embedder.input_proj"),
        (r"^v\.position_embd\.weight", "v.patch_embedder.position_embedding_table"),
        (r"^(v\.std_\w+)\.weight", r"\1"),
        (r"^v\.blk", "v.encoder.layers"),
        (r"\.ln1", ".input_layernorm"),
        (r"\.attn_post_norm", ".post_attention_layernorm"),
        (r"\.ln2", ".pre_feedforward_layernorm"),
        (r"\.ffn_post_norm", ".post_feedforward_layernorm"),
        (r"\.attn_([qk]_norm)", r".self_attn.\1"),
        (r"\.attn_([qkvo])(ut)?\.", r".self_attn.\1_proj."),
        (r"\.ffn_(gate|up|down)", r".mlp.\1_proj"),
        (r"(layers\..*_proj)\.weight", r"\1.linear.weight"),
        (r"^v\.", "vision_tower."),
        (r"^mm\.input_projection", "embed_vision.embedding_projection"),
    )

    def layout(self, pixels: Pixels) -> Layout:
        return Layout(["<|image>", int(pixels["num_soft_tokens_per_image"][0]), "<image|>"])

    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        rows: Tensor = model.get_image_features(pixels["pixel_values"], pixels["image_position_ids"]).pooler_output[0]
        return rows

    def rules(self, architecture: Architecture) -> Rules:
        text = self.config.text_config
        is_bidirectional = text.use_bidirectional_attention == "vision"
        return Rules("in windows" if is_bidirectional else "nowhere", filler_token=text.pad_token_id or 0)

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        tensors, sizes = file.tensors, file.sizes()
        _colours_last(tensors, "vision_tower.patch_embedder.input_proj.weight", sizes["patch_size"])
        vision = sizes | {
            "intermediate_size": file.settings["feed_forward_length"],
            "num_key_value_heads": sizes["num_attention_heads"],
            "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"],
            "position_embedding_size": tensors["vision_tower.patch_embedder.position_embedding_table"].shape[1],
            "use_clipped_linears": any(name.endswith("input_max") for name in tensors),
            "standardize": "vision_tower.std_bias" in tensors,
        }
        config = {"model_type": "gemma4", "vision_config": vision, "text_config": _text_config(file)}
        return config, {"patch_size": sizes["patch_size"]}


class Gemma4Unified(Gemma4):
    """It has no tower. Each patch is projected straight to a row."""

    model_types = ("gemma4_unified",)
    projector_types = ("gemma4uv",)
    ollama_architectures = ()
    gguf_names = (
        (r"^v\.patch_norm\.([12])", r"embed_vision.patch_ln\1"),
        (r"^v\.patch_norm\.3", "embed_vision.pos_norm"),
        (r"^v\.patch_embd", "embed_vision.patch_dense"),
        (r"^v\.position_embd\.weight", "embed_vision.pos_embedding"),
        (r"^mm\.input_projection", "embed_vision.multimodal_embedder.embedding_projection"),
    )

    def processor_settings(self, stored: JsonMapping) -> JsonMapping:
        """Its own processor needs torchvision. That merges small patches, where this one cuts large ones at once."""
        return {**stored, "patch_size": self.config.vision_config.model_patch_size, "pooling_kernel_size": 1}

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        tensors, patch_size = file.tensors, file.settings["patch_size"]
        for name in ("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"):
            _colours_last(tensors, f"embed_vision.{name}", patch_size * _USUAL_POOLING)
        positions = tensors["embed_vision.pos_embedding"] = tensors["embed_vision.pos_embedding"].transpose(0, 1)
        count, _, width = positions.shape
        vision = {"patch_size": patch_size, "mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": count}
        return {"model_type": "gemma4_unified", "vision_config": vision, "text_config": _text_config(file)}, {}


def _text_config(file: Projector) -> JsonObject:
    """No file says which attention it has. The published models with inputs for each layer are the causal ones."""
    return {"use_bidirectional_attention": None if file.architecture.token_inputs else "vision"}


def _colours_last(tensors: Tensors, name: str, side: int) -> None:
    """GGUF has the inputs of a patch as [colour, row, column]."""
    tensors[name] = tensors[name].reshape(-1, 3, side, side).permute(0, 2, 3, 1)
