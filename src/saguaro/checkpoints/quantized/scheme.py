"""How a config says that its checkpoint is quantised. What is not supported is refused here, before any download."""

import math
from pathlib import Path
from typing import NamedTuple, NoReturn

from saguaro.checkpoints.files import read_json
from saguaro.checkpoints.number_types import MXFP4, NVFP4
from saguaro.checkpoints.quantized.module import check_group_size
from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonMapping
from saguaro.ops.blocks import SLAB, Encoding

# NVIDIA's ModelOpt may say only here that it has quantised a model.
MODELOPT_CONFIG = "hf_quant_config.json"
# The first releases of AutoGPTQ and AutoAWQ wrote these, and nothing into config.json.
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"

_FP8 = Encoding("float32", bits=8, block=SLAB, is_float=True)
_MODELOPT = {"FP8": _FP8, "FP8_PER_CHANNEL_PER_TOKEN": _FP8, "FP8_PB_WO": _FP8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_COMPRESSED_FORMATS = {
    *("dense", "mixed-precision", "int-quantized", "float-quantized", "naive-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class Scheme(NamedTuple):
    # That of most matrices, for sizing the model before it is downloaded. Each matrix's own tensors have the last word.
    encoding: Encoding
    packing: str = ""  # of tensors that are named qweight: gptq, gptq_v2 or awq
    group_size: int = 0  # 0 if it is not stated
    is_reordered: bool = False
    only_experts: bool = False
    has_zero_points: bool = False  # the config says that every matrix has stored ones


def read_scheme(folder: Path, config: JsonMapping) -> Scheme | None:
    """None if the weights are not quantised."""
    described = _description(folder, config)
    if not described:
        return None
    if not isinstance(described, dict):
        _refuse(str(described))
    method = str(described.get("quant_method") or "").lower()
    if method == "mxfp4":
        return Scheme(MXFP4, only_experts=True)
    if method == "gptq":
        packing = described.get("checkpoint_format") or described.get("format") or "gptq"
        return _packed("GPTQ", "marlin" if described.get("is_marlin_format") else str(packing), described)
    if method == "awq":
        version = str(described.get("version") or "gemm").lower()
        return _packed("AWQ", "awq" if version == "gemm" else version, described)
    if method in ("auto-round", "auto_round", "intel/auto-round"):
        return _packed("auto-round", _auto_round_packing(described), described)
    if method in ("fp8", "fbgemm_fp8"):
        return _fp8(described)
    if method == "compressed-tensors":
        return _compressed(described)
    algorithm = str(described.get("quant_algo") or "")
    if method in ("", "modelopt") and algorithm in _MODELOPT:
        return Scheme(_MODELOPT[algorithm])
    if method or algorithm:
        _refuse(f"{method} {algorithm}".strip())
    _refuse("mlx" if {"bits", "group_size"} <= described.keys() else "a format that its config does not name")


def _description(folder: Path, config: JsonMapping) -> Json:
    text = config.get("text_config")
    for own in (config, text if isinstance(text, dict) else {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if own.get(key):
                return own[key]
    if (folder / MODELOPT_CONFIG).exists():
        modelopt = read_json(folder / MODELOPT_CONFIG)
        described = modelopt.get("quantization", modelopt)
        # It may have quantised only the KV cache.
        return described if isinstance(described, dict) and described.get("quant_algo") else None
    if (folder / GPTQ_CONFIG).exists():
        return {"quant_method": "gptq"} | read_json(folder / GPTQ_CONFIG)
    if (folder / AWQ_CONFIG).exists() and "w_bit" in (awq := read_json(folder / AWQ_CONFIG)):
        return awq | {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size")}
    return None


def _refuse(name: str) -> NoReturn:
    raise ModelError(
        f"the checkpoint is already quantised, as {name:.80}, which is not supported; use a GGUF, GPTQ, AWQ, FP8 or "
        "NVFP4 release of the model, or a 16-bit release, if it has one, with the quantization option"
    )


def _group_size(stated: Json) -> int:
    size = max(0, stated) if isinstance(stated, int) else 0
    check_group_size(size)
    return size


def _integers(bits: int, group_size: int) -> Encoding:
    return Encoding(bits=bits, block=group_size or SLAB, has_zero_points=True)


def _packed(name: str, packing: str, described: JsonMapping) -> Scheme:
    if packing not in ("gptq", "gptq_v2", "awq"):
        _refuse(f"{name} in the layout {packing}")
    bits = described.get("bits", 4)
    if bits not in ((4,) if packing == "awq" else (4, 8)):
        _refuse(f"{name} of {bits} bits")
    if str(described.get("pack_dtype", "int32")) != "int32":
        _refuse(f"{name} packed in {described['pack_dtype']}")
    # Each of these changes the arithmetic, and is not built.
    for extra in ("adapter", "rotation", "rotation_config", "hadamard_config"):
        if described.get(extra):
            _refuse(f"{name} with the setting {extra}")
    group_size = _group_size(described.get("group_size"))
    is_reordered = bool(described.get("desc_act") and group_size and not described.get("static_groups"))
    return Scheme(_integers(int(bits), group_size), packing, group_size, is_reordered)


def _auto_round_packing(described: JsonMapping) -> str:
    if (data_type := described.get("data_type", "int")) != "int":
        _refuse(f"auto-round's {data_type}")
    stated = str(described.get("packing_format") or described.get("backend") or "auto_round:auto_gptq")
    gptq_v2 = dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), "gptq_v2")
    gptq = dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq")
    return {**gptq_v2, **gptq, "auto_round:auto_awq": "awq"}.get(stated, stated)


def _fp8(described: JsonMapping) -> Scheme:
    if (number := described.get("fmt", "e4m3")) != "e4m3":
        _refuse(f"FP8 of the type {number}")
    block = described.get("weight_block_size")
    return Scheme(_FP8, group_size=_group_size(block[-1] if isinstance(block, list) and block else 0))


def _compressed(described: JsonMapping) -> Scheme | None:
    sparsity = described.get("sparsity_config")
    stated = described.get("config_groups")
    groups = [own for own in stated.values() if isinstance(own, dict)] if isinstance(stated, dict) else []
    for part in (described, *groups, sparsity if isinstance(sparsity, dict) else {}):
        if str(part.get("format") or "dense") not in _COMPRESSED_FORMATS:
            _refuse(f"compressed-tensors' {part['format']}")
    if described.get("transform_config"):
        _refuse("compressed-tensors with rotations (transform_config)")
    schemes = [_compressed_weights(own["weights"]) for own in groups if isinstance(own.get("weights"), dict)]
    # It may have quantised only the KV cache.
    if not schemes:
        return None
    widest = max(schemes, key=lambda scheme: scheme.encoding.bits_per_weight)
    return widest._replace(
        is_reordered=all(own.is_reordered for own in schemes),
        has_zero_points=all(own.has_zero_points for own in schemes),
    )


def _compressed_weights(weights: JsonMapping) -> Scheme:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    block = weights.get("block_structure")
    stated_size = block[-1] if isinstance(block, list) and block else weights.get("group_size")
    if kind == "float4" and stated_size in (NVFP4.block, MXFP4.block):
        return Scheme(NVFP4 if stated_size == NVFP4.block else MXFP4)
    if kind not in ("int4", "int8", "float8"):
        _refuse(f"compressed-tensors' {kind}")
    size = _group_size(stated_size)
    encoding = _FP8._replace(block=math.gcd(size, SLAB)) if kind == "float8" else _integers(int(kind[-1]), size)
    is_reordered = weights.get("actorder") in ("group", "dynamic", True)
    return Scheme(encoding, "", size, is_reordered, has_zero_points=weights.get("symmetric") is False)
