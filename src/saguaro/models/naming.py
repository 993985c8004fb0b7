"""Where each format keeps the tensor of each role. A family lists only where it differs from these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from saguaro.arrays import Floats


@dataclass(frozen=True)
class Stored:
    """One way in which files hold a tensor."""

    # The name after the layer's prefix. {kind} stands for "weight" or "bias". {expert} stands for an expert's number,
    # where each expert has a tensor of its own.
    name: str
    # If the stored tensor is fused, the roles whose rows it holds, in order.
    stack: tuple[str, ...] = ()
    # The fused roles take turns row by row, instead of following one another.
    alternates: bool = False
    # It is stored as [inputs, outputs].
    is_transposed: bool = False
    # Its rows are ordered for a rope that turns neighbouring dimensions. Ours pairs the two halves of a head.
    pairs_neighbours: bool = False
    # Applied to a vector as it is read.
    convert: Callable[[Floats], Floats] | None = None


# For each role, the ways in which it may be stored, which are tried in turn. A key "ROLE.bias" is for a bias that is
# named differently from its weight. A string is short for Stored(name + ".{kind}").
Naming = Mapping[str, str | Stored | tuple[Stored, ...]]

_QKV = ("attn_q", "attn_k", "attn_v")
EXPERT_GATE_UP = ("ffn_gate_exps", "ffn_up_exps")


def expert_names(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Naming:
    """The names of a module's experts: stacked, as transformers v5 holds them, or with tensors for each expert."""
    stacked = Stored(f"{module}.gate_up_proj", EXPERT_GATE_UP)
    return {
        "ffn_gate_exps": (stacked, Stored(f"{module}.{{expert}}.{gate}.{{kind}}")),
        "ffn_up_exps": (stacked, Stored(f"{module}.{{expert}}.{up}.{{kind}}")),
        "ffn_down_exps": (Stored(f"{module}.down_proj"), Stored(f"{module}.{{expert}}.{down}.{{kind}}")),
    }


def plus_one(naming: Naming, *roles: str) -> Naming:
    """The same names, for norms that multiply by one plus their stored weight."""
    return {role: Stored(f"{naming[role]}.{{kind}}", convert=lambda weight: weight + 1) for role in roles}


def stacked_or_apart(name: str, roles: tuple[str, ...]) -> Naming:
    """For GGUF, whose converter may fuse these roles into one tensor."""
    return {role: (Stored(f"{role}.{{kind}}"), Stored(f"{name}.{{kind}}", roles)) for role in roles}


SAFETENSORS: Naming = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **expert_names("mlp.experts"),
}

# Any other role is its own name.
GGUF: Naming = {**stacked_or_apart("attn_qkv", _QKV), **stacked_or_apart("ffn_gate_up_exps", EXPERT_GATE_UP)}

# llama.cpp reorders the queries and keys of Llama and of the families that it treats as Llama.
GGUF_LIKE_LLAMA: Naming = {
    role: (Stored(f"{role}.{{kind}}", pairs_neighbours=True), Stored("attn_qkv.{kind}", _QKV, pairs_neighbours=True))
    for role in _QKV[:2]
}
