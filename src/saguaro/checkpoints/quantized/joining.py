"""Finds the quantised matrices among a checkpoint's tensors, and gives each the name that it would have unquantised."""

from collections.abc import Mapping

from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.quantized import fp4, fp8, gptq, integers
from saguaro.checkpoints.quantized.module import Joined, Module
from saguaro.checkpoints.quantized.scheme import Scheme
from saguaro.errors import ModelError

# These scale a matrix's inputs.
_NOT_BUILT = (".pre_quant_scale", ".act.scales")


def with_matrices_joined(entries: Mapping[str, Entry], scheme: Scheme) -> dict[str, Entry]:
    joined = dict(entries)
    for key in entries:
        if key.endswith(_NOT_BUILT):
            raise ModelError(f"it holds the tensor {key}, which changes a matrix's inputs and is not supported")
        if found := _matrix_at(key, entries, scheme):
            name, module, matrix = found
            for used in module.used:
                joined.pop(used, None)
            joined[name] = matrix
    return joined


def _matrix_at(key: str, entries: Mapping[str, Entry], scheme: Scheme) -> tuple[str, Module, Joined] | None:
    """The matrix whose codes this tensor holds, if any, with its name."""
    stored = entries[key].type.name
    leaf = key.rpartition(".")[2]
    if stored == "F8_E4M3" and "scale" not in leaf and "zero_point" not in leaf:
        module = Module(key, entries)
        return key, module, fp8.read_fp8(module, scheme)
    if stored == "U8" and leaf.endswith("_blocks"):
        module = Module(key.removesuffix("_blocks"), entries)
        return key, module, fp4.read_mxfp4_stack(module)

    module = Module(key.removesuffix(leaf), entries)
    if leaf == "qweight" and scheme.packing:
        matrix = gptq.read_awq(module, scheme) if scheme.packing == "awq" else gptq.read_gptq(module, scheme)
    elif (leaf, stored) in (("weight_packed", "I32"), ("weight", "I8")):
        matrix = integers.read_integers(module, scheme)
    elif leaf in ("weight_packed", "weight") and stored == "U8":
        matrix = fp4.read_nvfp4(module) if module.has("weight_scale", "F8_E4M3") else fp4.read_mxfp4(module)
    else:
        return None
    return f"{module.prefix}weight", module, matrix
