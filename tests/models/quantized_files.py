"""Checkpoints that compressed-tensors and auto-round have written, with the weights that those libraries read back."""

import copy
import json
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests import tiny

LIBRARY_PRESETS = ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")


def compressed_weights(name, group):
    own = {
        "int4": {"num_bits": 4, "strategy": "group", "group_size": group},
        "int4 with zero points": {"num_bits": 4, "strategy": "group", "group_size": group, "symmetric": False},
        "int8": {"num_bits": 8, "strategy": "channel"},
        "FP8 by block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [group, group]},
    }
    if name in own:
        return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**own[name]))
    return QuantizationScheme(
        targets=["Linear"], weights=preset_name_to_scheme(name, ["Linear"]).weights, input_activations=None
    )


def _calibrate(module):
    """Rounds to nearest, from each group's least and greatest weight."""
    arguments, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
    height, width = arguments.block_structure or (len(weight) // rows, arguments.group_size or weight.shape[1])
    blocks = pad(weight, (0, columns * width - weight.shape[1], 0, rows * height - len(weight)))
    blocks = blocks.view(rows, height, columns, width)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max()).reshape(1)
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero_points.reshape(module.weight_scale.shape))


def write_compressed(model, folder, name, group=32, ignore=()):
    """Returns the model with the library's own dequantised weights."""
    quantized = copy.deepcopy(model)
    config = QuantizationConfig(config_groups={"all": compressed_weights(name, group)}, ignore=["lm_head", *ignore])
    apply_quantization_config(quantized, config)
    modules = {key: own for key, own in quantized.named_modules() if hasattr(own, "weight_scale")}
    for module in modules.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(quantized, "int-quantized" if name == "W8A8" else None)
    compressor.compress_model(quantized)
    _save(model, quantized.state_dict(), folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(quantized)
    return _with_weights(model, {key: module.weight for key, module in modules.items()})


def write_packed(model, folder, packing, bits=4, group=32, reordered=False, ignore=()):
    """GPTQ or AWQ, packed and unpacked by auto-round's layers. Reordering is done here, since it has none."""
    tensors, weights = dict(model.state_dict()), {}
    for key, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear) and key != "lm_head" and key not in ignore:
            # The projections of one input share an order, as they do after real calibration.
            seed = linear.in_features + sum(map(ord, key.rpartition(".")[0]))
            order = torch.randperm(linear.in_features, generator=torch.Generator().manual_seed(seed))
            stored, weights[key] = _packed(linear, packing, bits, group, order if reordered else None)
            del tensors[f"{key}.weight"]
            tensors |= {f"{key}.{suffix}": tensor for suffix, tensor in stored.items()}
    _save(model, tensors, folder)
    described = (
        {"quant_method": "awq", "version": "gemm"}
        if packing == "awq"
        else {"quant_method": "gptq", "checkpoint_format": packing}
    )
    describe(folder, described | {"bits": bits, "group_size": group, "desc_act": reordered})
    return _with_weights(model, weights)


def _packed(linear, packing, bits, group, order):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = linear.weight.shape
    in_order = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    in_order.weight.copy_(linear.weight if order is None else linear.weight[:, order])
    groups = pad(in_order.weight, (0, -inputs % group)).view(outputs, -1, group)
    low, high = groups.amin(-1).clamp(max=-1e-3), groups.amax(-1).clamp(min=1e-3)
    # One code is spared, so that no zero point is 0, which auto-round cannot read back from the first version.
    scales = ((high - low) / (2**bits - 3)).half().float()
    zeros = (-low / scales).round() + 1
    if packing == "awq":
        layer = WQLinear_GEMM.from_linear(
            in_order, bits, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), bits, group).T
        return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}, weight

    layer = (qlinear_torch_zp if packing == "gptq" else qlinear_torch).QuantLinear(bits, group, inputs, outputs, False)
    layer.device = "cpu"
    layer.pack(in_order, scales, zeros, None, "cpu")
    stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    layer.scales = layer.scales.float()
    places = torch.arange(inputs) if order is None else order.argsort()
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)[None, :, None]
    codes = (layer.qweight[:, None] >> shifts & 2**bits - 1).flatten(0, 1)[places]
    stored["qweight"] = (codes.unflatten(0, (-1, 32 // bits)) << shifts).sum(1, dtype=torch.int32)
    return stored | {"g_idx": (places // group).int()}, layer(torch.eye(inputs))[places].T


def as_modelopt(folder):
    """The same NVFP4 tensors under ModelOpt's names, which multiply where compressed-tensors divides."""
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        is_overall = key.endswith("weight_global_scale")
        tensors[key.replace("_packed", "").replace("global_scale", "scale_2")] = (
            (1 / tensor)[0] if is_overall else tensor
        )
    save_file(tensors, folder / "model.safetensors")
    describe(folder, None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))


def as_plain_fp8(folder, group):
    """The same blocks of FP8 under the names that DeepSeek and Qwen use."""
    tensors = load_file(folder / "model.safetensors")
    save_file({key.replace("_scale", "_scale_inv"): own for key, own in tensors.items()}, folder / "model.safetensors")
    describe(folder, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [group, group]})


def describe(folder, description):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": description}))


def write(model, folder, name, group=32, ignore=()):
    """Returns the model that the checkpoint stands for."""
    if name in PACKED:
        return write_packed(model, folder, group=group, ignore=ignore, **PACKED[name])
    stands_for = write_compressed(model, folder, _RENAMED.get(name, name), group, ignore)
    if name == "ModelOpt":
        as_modelopt(folder)
    if name == "plain FP8":
        as_plain_fp8(folder, group)
    return stands_for


PACKED = {
    "GPTQ": {"packing": "gptq"},
    "GPTQ v2": {"packing": "gptq_v2"},
    "GPTQ reordered": {"packing": "gptq", "reordered": True},
    "GPTQ 8 bits": {"packing": "gptq", "bits": 8},
    "AWQ": {"packing": "awq"},
}
_RENAMED = {"ModelOpt": "NVFP4A16", "plain FP8": "FP8 by block"}
FORMATS = (*PACKED, "int4", "int4 with zero points", "int8", "FP8 by block", *LIBRARY_PRESETS, *_RENAMED)


def _save(model, tensors, folder):
    model.config.save_pretrained(folder)
    kept = {key: own.contiguous().clone() for key, own in tensors.items()}
    if model.config.tie_word_embeddings:
        del kept["lm_head.weight"]
    save_file(kept, Path(folder, "model.safetensors"))


def _with_weights(model, weights):
    stands_for = copy.deepcopy(model).float()
    for key, weight in weights.items():
        stands_for.get_submodule(key).weight.data = weight.data.float()
    return stands_for


def write_experts(folder, name, **sizes):
    """A tiny Qwen3 with experts, which are quantised one by one, as they are published."""
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64, "num_experts": 3} | sizes
    model = tiny.random_model("qwen3_moe", num_experts_per_tok=2, initializer_range=0.1, **sizes)
    apart = copy.deepcopy(model)
    for layer in apart.model.layers:
        stacks = zip(*layer.mlp.experts.gate_up_proj.chunk(2, 1), layer.mlp.experts.down_proj, strict=True)
        layer.mlp.experts = torch.nn.ModuleList(_expert(*weights) for weights in stacks)
    stands_for = write(apart, folder, name)
    for layer, own in zip(model.model.layers, stands_for.model.layers, strict=True):
        gates, ups, downs = (torch.stack([one[role].weight for one in own.mlp.experts]) for role in _EXPERT_ROLES)
        layer.mlp.experts.gate_up_proj.data, layer.mlp.experts.down_proj.data = torch.cat([gates, ups], 1), downs
        layer.self_attn = own.self_attn
    return model


_EXPERT_ROLES = ("gate_proj", "up_proj", "down_proj")


def _expert(*weights):
    expert = torch.nn.ModuleDict()
    for role, weight in zip(_EXPERT_ROLES, weights, strict=True):
        expert[role] = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
        expert[role].weight.copy_(weight)
    return expert
