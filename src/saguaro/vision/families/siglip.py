"""The tower that Idefics3 and Gemma 3 share, as GGUF files have it."""

from saguaro.json_types import JsonObject
from saguaro.vision.family import Projector

NAMES = (
    (r"^v\.patch_emb\w+", "v.embeddings.patch_embedding"),
    (r"^v\.position_emb\w+", "v.embeddings.position_embedding"),
    (r"^v\.post_ln", "v.post_layernorm"),
    (r"^v\.blk", "v.encoder.layers"),
    (r"\.ln([12])", r".layer_norm\1"),
    (r"\.attn_out(put)?", ".attn_out"),
    (r"\.attn_(q|k|v|out)", r".self_attn.\1_proj"),
    (r"\.ffn_up", ".mlp.fc1"),
    (r"\.ffn_down", ".mlp.fc2"),
)


def config_of(file: Projector) -> JsonObject:
    hidden, units = file.settings["embedding_length"], file.settings["feed_forward_length"]
    tensors = file.tensors
    # Early files have the names of the MLP's two matrices the wrong way round.
    for name in [name for name in tensors if name.endswith("fc1.weight")]:
        if units != hidden == len(tensors[name]):
            for own in (name, name.replace("weight", "bias")):
                other = own.replace("fc1", "fc2")
                tensors[own], tensors[other] = tensors[other], tensors[own]
    return file.sizes() | {
        "intermediate_size": units,
        "image_size": file.settings["image_size"],
        "layer_norm_eps": file.settings.get("attention.layer_norm_epsilon", 1e-6),
    }
