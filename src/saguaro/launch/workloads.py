"""What a pass of a named model reads and multiplies, from its config alone."""

from saguaro.config import Settings
from saguaro.launch.models import Model, Share, draft_model, open_draft, open_target, target_model
from saguaro.models.architecture import Architecture
from saguaro.policy.cards import Workload


def workloads_of(
    model: str, draft: str, quantization: str | None, context: int
) -> tuple[Workload, Workload, Architecture]:
    """The target's and the draft's, and the draft's shape."""
    settings = Settings(model, quantization=quantization)
    big = target_model(settings, open_target(settings), "cuda:0", {})
    small = draft_model(settings, open_draft(settings, draft), "cuda:0")
    return workload_of(big, context), workload_of(small, context), small.checkpoint.architecture


def workload_of(model: Model, context: int) -> Workload:
    """For a split model, of its part on the device."""
    return _workload(model, model.shares()[1], context)


def host_workload_of(model: Model, context: int) -> Workload:
    return _workload(model, model.shares()[0], context)


def _workload(model: Model, share: Share, context: int) -> Workload:
    shape, sizes = model.checkpoint.architecture, share.tensor_bytes
    active = {name: count for name, count in shape.active_parameters_by_tensor.items() if name in sizes}
    stacks = {name: shape.tensors[name] for name in sizes if shape.tensors[name].experts}
    chosen_share = next((needed.chosen / needed.experts for needed in stacks.values()), 0)
    always_read_bytes = sum(sizes[name] for name in active if name not in stacks)
    token, recent_token, state = share.cache_bytes
    # A state is read and written.
    cache_bytes = context * token + min(context, shape.window) * recent_token + 2 * state
    expert_bytes = sum(sizes[name] for name in stacks)
    return Workload(len(share.layers), sum(active.values()), always_read_bytes, cache_bytes, expert_bytes, chosen_share)
