"""Writes a transformers model as GGUF, as llama.cpp's converter would. The names are the gguf package's."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType as Value

from tests import tiny

ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
}
LIKE_LLAMA = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "top_k_experts num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
# Where the gguf package's table goes by a name that the converter makes up first.
RENAMED = {
    r"(block_sparse_moe|mlp|feed_forward)?\.?experts\.": "mlp.experts.",
    r"block_sparse_moe\.router": "mlp.gate",
    r"dt_bias": "dt_proj.bias",
    r"expert_bias": "expert_bias.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias": "_proj.bias",
    r"(\d)mlp": r"\1.mlp",
}
FIXED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def settings_of(model, family):
    config = model.config.to_dict()
    own = {
        key: next((config[name] for name in names.split() if config.get(name) is not None), None)
        for key, names in KEYS.items()
    }
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    own |= {
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope["rope_type"] in ("yarn", "linear"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    layers = model.model.layers
    if family.startswith("qwen35"):
        own["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        own |= {"full_attention_interval": 4, "rope.dimension_count": config["head_dim"] // 4}
        own["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if family.startswith("lfm2"):
        own["attention.head_count_kv"] = [
            config["num_key_value_heads"] * (kind != "conv") for kind in config["layer_types"]
        ]
        own["feed_forward_length"] = layers[0].feed_forward.w1.out_features
    if family == "gemma4":
        own["attention.sliding_window_pattern"] = [layer.self_attn.is_sliding for layer in layers]
        own["attention.head_count_kv"] = [
            config["num_attention_heads"] // layer.self_attn.num_key_value_groups for layer in layers
        ]
        own["feed_forward_length"] = [layer.mlp.intermediate_size for layer in layers]
        own["attention.key_length_swa"] = config["head_dim"]
        own["attention.key_length"] = own["attention.value_length"] = layers[-1].self_attn.head_dim
    return {f"{family}.{key}": value for key, value in own.items() if value is not None}


def tokenizer_settings():
    described = json.loads(tiny.byte_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    kinds = [3 if token in (tiny.BOS, tiny.EOS) else 1 for token in range(len(tokens))]
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds, "add_bos_token": True}
    own |= {"merges": list(map(" ".join, described["merges"])), "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": tiny.TEMPLATE}


def tiled(name, tensor, config):
    """Has the value heads of a delta net take the key heads in turn."""
    if "linear_attn.norm" in name:
        return tensor
    dim = 1 if "out_proj" in name else 0
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
    front, values = tensor.movedim(dim, 0).tensor_split([keys])
    heads = values.unflatten(
        0, (config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads, -1)
    )
    return torch.cat([front, heads.transpose(0, 1).flatten(0, 2)]).movedim(0, dim)


def converted(name, tensor, config, family):
    """The tensors that one becomes."""
    if family in LIKE_LLAMA and re.search("[qk]_proj", name):
        tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if re.match("gemma3|qwen35", family) and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if "linear_attn" in name:
        tensor = tiled(name, -tensor.exp() if name.endswith("A_log") else tensor, config)
    if re.search(r"conv(1d)?\.weight|shared_expert_gate", name):
        tensor = tensor.squeeze()
    if family == "gpt-oss" and tensor.dim() == 3:
        tensor = tensor.transpose(1, 2)
    if "gate_up_proj" not in name or family == "gemma4":
        return {name: tensor}
    halves = (tensor[:, 0::2], tensor[:, 1::2]) if family == "gpt-oss" else tensor.chunk(2, 1)
    return {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}


def tensors_of(model, family):
    config, found = model.config, {}
    architecture = next(one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for whole_name, whole in model.state_dict().items():
        if whole_name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for name, tensor in converted(whole_name, whole, config, family).items():
            fixed = [f"blk.{name.split('.')[2]}.{own}" for end, own in FIXED.items() if name.endswith(end)]
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            found[fixed[0] if fixed else names.get_name(name, (".weight", ".bias")) or name] = tensor
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        found["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    if family == "gemma4":
        found["rope_freqs.weight"] = torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1, 1e30)
    return found


def write(
    model, path, kind=lambda name: Kind.F32, metadata=None, edit=lambda tensors: tensors, architecture=None, **options
):
    """`architecture` is another name for the family."""
    family = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, architecture or family, **options)
    for key, value in (settings_of(model, family) | tokenizer_settings() | (metadata or {})).items():
        if value is not None:
            key = re.sub(rf"^{family}\.", f"{architecture or family}.", key)
            writer.add_key_value(key, value, Value.UINT32 if type(value) is int else Value.get_type(value))
    for name, tensor in edit(tensors_of(model, family)).items():
        is_matrix = (
            tensor.dim() > 1 and name.endswith("weight") and not re.search(r"conv(1d)?\.weight|ffn_gate_inp", name)
        )
        own_kind = kind(name) if is_matrix else Kind.F32
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
