"""The multi-token prediction head that Qwen3.5 and 3.6 carry in their own files.

A row joins a token's embedding with the final state of the position before it, and runs one more layer of the
target's own kind. Past the verified tokens, that state is the head's own output.
"""

from dataclasses import dataclass

from saguaro.errors import ModelError
from saguaro.models.architecture import Architecture, MapLayers, Steps
from saguaro.models.aux_states import AuxLayers
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.run import Run, Value, build_norm
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Name, Part, Weights
from saguaro.models.family import Family
from saguaro.models.heads.head import Description, Head, in_layers
from saguaro.models.naming import GGUF, SAFETENSORS, Naming, plus_one

_PROJECTION = "nextn.eh_proj"
_NORMS: Naming = {
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


@dataclass(frozen=True, kw_only=True)
class Mtp(Head):
    @property
    def state_width(self) -> int:
        return self.hidden

    def build(self, weights: Weights, map_layers: MapLayers = map) -> Steps:
        embedding, to_logits = self.build_embedding_and_head(weights)
        embedding_norm, state_norm, final_norm = (build_norm(weights, role) for role in _NORMS)
        projection = weights.projection(Part(_PROJECTION, (self.hidden, 2 * self.hidden)))
        [layer] = self.build_layers(weights, map_layers)

        def forward(run: Run) -> Value:
            ops = run.ops
            both = ops.join(embedding_norm(run, ops.embed(embedding)), state_norm(run, ops.states()))
            state = final_norm(run, layer(run, run.project(both, projection), outputs_only=True))
            ops.emit(state)
            return to_logits(run, state)

        return Steps(forward)


def describe_in_safetensors(family: Family, target: Architecture) -> Description:
    names = {**SAFETENSORS, **family.names, **plus_one(_NORMS, *_NORMS), _PROJECTION: "fc"}
    return Description(_head(family, target), names, lambda name: f"mtp.{in_layers(name)}")


def describe_in_gguf(family: Family, target: Architecture) -> Description:
    """It is the block after the target's last. A file that has nothing else repeats the two tables."""

    def prefix(name: Name) -> str:
        return "" if name in (EMBEDDING, HEAD) else f"blk.{len(target.layers)}."

    return Description(_head(family, target), {**GGUF, **family.gguf_names}, prefix)


def is_mtp_key(key: str) -> bool:
    return key.endswith(("mtp.fc.weight", f".{_PROJECTION}.weight"))


def _head(family: Family, target: Architecture) -> Mtp:
    if not family.has_mtp:
        raise ModelError(f"models of the architecture {family.model_types[0]!r} have no MTP head that is supported")
    layer = next(layer for layer in reversed(target.layers) if isinstance(layer.mixer, Attention))
    return Mtp.of(target, target, layers=(layer,), aux_layers=AuxLayers((len(target.layers),)))
