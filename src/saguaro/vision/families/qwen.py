"""Qwen3-VL and Qwen3.5: an image is a grid with positions of its own. Qwen3-VL also feeds its first layers."""

from typing import TYPE_CHECKING, Any

from saguaro.json_types import JsonObject
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.vision.family import Layout, Pixels, Projector, Tensors, VisionFamily
from saguaro.vision.prompt import Rules

if TYPE_CHECKING:
    from torch import Tensor

_VL_PAIRS, _QWEN3_5_PAIRS = (24, 20, 20), (11, 11, 10)


class Qwen(VisionFamily):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    processor = "Qwen2VLImageProcessorPil"
    image_token = placeholder = "<|image_pad|>"
    around = ("<|vision_start|>", "<|vision_end|>")
    projector_types = ("qwen3vl_merger",)
    ollama_architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    gguf_names = (
        (r"^v\.patch_emb(d|ed)", "v.patch_embed.proj"),
        (r"^v\.position_embd", "v.pos_embed"),
        (r"^v\.post_ln", "v.merger.norm"),
        (r"^mm\.0", "v.merger.linear_fc1"),
        (r"^mm\.2", "v.merger.linear_fc2"),
        (r"^v\.deepstack_merger\.", "v.deepstack_merger_list."),
        (r"^(v\.deepstack\.\d+)\.fc", r"\1.linear_fc"),
        (r"^v\.blk", "v.blocks"),
        (r"\.ln([12])", r".norm\1"),
        (r"\.attn_out(put)?", ".attn.proj"),
        (r"\.attn_", ".attn."),
        (r"\.ffn_up", ".mlp.linear_fc1"),
        (r"\.ffn_down", ".mlp.linear_fc2"),
        (r"^v\.", "visual."),
    )

    def layout(self, pixels: Pixels) -> Layout:
        _, rows, columns = (pixels["image_grid_thw"][0] // self.config.vision_config.spatial_merge_size).tolist()
        return Layout([rows * columns], columns)

    def features(self, model: Any, pixels: Pixels) -> "Tensor":
        import torch

        output = model.visual(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"], return_dict=True)
        return torch.cat([output.pooler_output, *(output.get("deepstack_features") or ())], 1)

    def rules(self, architecture: Architecture) -> Rules:
        usual = _QWEN3_5_PAIRS if architecture.is_recurrent else _VL_PAIRS
        pairs = self.config.text_config.rope_parameters.get("mrope_section") or usual
        rope = next(layer.mixer.rope for layer in architecture.layers if isinstance(layer.mixer, Attention))
        return Rules(axis_pairs=tuple(pairs[:3]), rope=rope)

    @staticmethod
    def from_gguf(file: Projector) -> tuple[JsonObject, JsonObject]:
        settings, tensors = file.settings, file.tensors
        _join_parts(tensors)
        marked = [index for index, is_marked in enumerate(settings.get("is_deepstack_layers", ())) if is_marked]
        deepstack = list(settings.get("deepstack_visual_indexes") or marked)
        # llama.cpp numbers each of those mergers by the layer that it follows.
        for index, layer in enumerate(deepstack):
            for name in [name for name in tensors if name.startswith(f"visual.deepstack.{layer}.")]:
                tensors[name.replace(f"deepstack.{layer}", f"deepstack_merger_list.{index}")] = tensors.pop(name)
        patch = {"patch_size": settings["patch_size"], "temporal_patch_size": 2}
        vision = patch | {
            "hidden_size": settings["embedding_length"],
            "depth": settings["block_count"],
            "num_heads": settings["attention.head_count"],
            "intermediate_size": len(tensors["visual.blocks.0.mlp.linear_fc1.weight"]),
            "spatial_merge_size": settings.get("spatial_merge_size", 2),
            "out_hidden_size": file.architecture.hidden,
            "num_position_embeddings": len(tensors["visual.pos_embed.weight"]),
            "deepstack_visual_indexes": deepstack if any("deepstack" in name for name in tensors) else [],
        }
        keys = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
        pairs = next((file.text[key] for key in keys if key in file.text), None)
        text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1.0, "mrope_section": pairs}}
        size = {
            "shortest_edge": settings.get("shortest_edge", 1 << 16),
            "longest_edge": settings.get("longest_edge", 1 << 24),
        }
        processor = patch | {"merge_size": vision["spatial_merge_size"], "size": size}
        config = {"model_type": "qwen3_vl", "vision_config": vision, "text_config": text}
        return config, processor | file.colours([0.5] * 3, [0.5] * 3)


def _join_parts(tensors: Tensors) -> None:
    """llama.cpp has the patches' weights apart for each of two frames, and Ollama the queries, keys and values."""
    import torch

    patches = "visual.patch_embed.proj.weight"
    if f"{patches}.1" in tensors:
        tensors[patches] = torch.stack([tensors[patches], tensors.pop(f"{patches}.1")], 2)
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [tensors.pop(name.replace(".q.", f".{part}.")).float() for part in "qkv"]
        tensors[name.replace(".q.", ".qkv.")] = torch.cat(parts)
