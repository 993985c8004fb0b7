"""In plain torch, activations and the mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from saguaro.ops.rules import Activation, Expert, Matrix, Routing


def activate(x: Tensor, rule: Activation) -> Tensor:
    x = x.clamp(max=rule.limit)
    match rule.curve:
        case "silu":
            return x * torch.sigmoid(rule.slope * x)
        case "gelu":
            return functional.gelu(x, approximate="tanh")
        case "sigmoid":
            return x.sigmoid()
        case "tanh":
            return x.tanh()


def gate(gate_up: Tensor, rule: Activation) -> Tensor:
    gates, ups = gate_up.chunk(2, -1)
    return activate(gates, rule) * (ups.clamp(-rule.limit, rule.limit) + rule.shift)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, [rows, chosen]."""
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(1)
    merits = scores if routing.selection_bias is None else scores + routing.selection_bias
    chosen = merits.argsort(descending=True, stable=True)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.renormalizes:
        # Sigmoids may all be near zero, so their sum is given a floor.
        weights = weights / (weights.sum(1, keepdim=True) + (1e-6 if routing.is_sigmoid else 0))
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return chosen, weights * routing.scale


def mix(
    linear: Callable[[Tensor, Matrix], Tensor],
    x: Tensor,
    logits: Tensor,
    experts: Sequence[Expert],
    routing: Routing,
    activation: Activation,
) -> Tensor:
    chosen, weights = route(logits.float(), routing)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == index)
        expert = experts[index]
        gate_up = torch.cat([linear(x[rows], matrix) for matrix in expert.gate_up], 1)
        total[rows] += weights[rows, ranks, None] * linear(gate(gate_up, activation), expert.down)
    return total
