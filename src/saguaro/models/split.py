"""Which parts of a model lie on the CPU, while the others lie on a card."""

import msgspec

from saguaro.models.blocks.weights import EMBEDDING, HEAD


class Split(msgspec.Struct, frozen=True):
    """As in llama.cpp, the CPU takes the first layers. The embedding is its too, unless that is also the head."""

    host_layers: int = 0  # the layers that lie wholly on the CPU, with their caches
    host_experts: int = 0  # the layers whose routed experts do, if they have any
    host_head: bool = False

    def __bool__(self) -> bool:
        return self != UNSPLIT

    def __str__(self) -> str:
        parts = [f"the first {self.host_layers} layers"] if self.host_layers else []
        if self.host_experts > self.host_layers:
            parts.append(
                f"the experts of {'the next' if parts else 'the first'} {self.host_experts - self.host_layers} layers"
            )
        return " and ".join([*parts, "the head"] if self.host_head else parts) or "nothing"

    def has_layer_on_host(self, layer: int) -> bool:
        return layer < self.host_layers

    def has_on_host(self, role: str, layer: int | None, of_experts: bool, tied: bool) -> bool:
        if layer is not None:
            return self.has_layer_on_host(layer) or (of_experts and layer < self.host_experts)
        if role in (HEAD.role, "output_norm") or (tied and role == EMBEDDING.role):
            return self.host_head
        # What is left belongs to the input. Tables of which a pass reads only a few rows would waste the card.
        return bool(self)


UNSPLIT = Split()
