"""What a pass of a named model reads and multiplies, from its config alone."""

from saguaro.config import Settings
from saguaro.launch.models import Model, draft_model, open_draft, open_target, target_model
from saguaro.models.architecture import Architecture
from saguaro.policy.cards import Workload


def workloads_of(
    model: str, draft: str, quantization: str | None, context: int
) -> tuple[Workload, Workload, Architecture]:
    """The target's and the draft's, and the draft's shape."""
    settings = Settings(model, quantization=quantization)
    big = target_model(settings, open_target(settings), "cuda:0", {})
    small = draft_model(settings, open_draft(settings, draft), "cuda:0")
    return _workload(big, context), _workload(small, context), small.checkpoint.architecture


def _workload(model: Model, context: int) -> Workload:
    shape, footprint = model.checkpoint.architecture, model.footprint()
    bytes_each = footprint.weight_bytes / shape.parameters
    stacks = [needed for needed in shape.tensors.values() if needed.experts]
    expert_bytes = bytes_each * sum(needed.size for needed in stacks)
    chosen_share = stacks[0].chosen / stacks[0].experts if stacks else 0
    always_read_bytes = bytes_each * shape.active_parameters - chosen_share * expert_bytes
    kv_bytes = context * footprint.kv_bytes_per_token + min(context, shape.window) * footprint.recent_bytes_per_token
    # A state is read and written.
    cache_bytes = kv_bytes + 2 * footprint.state_bytes
    return Workload(
        len(shape.layers), shape.active_parameters, always_read_bytes, cache_bytes, expert_bytes, chosen_share
    )
