"""The blocks that see one token at a time. Each takes the residual stream, and gives what is added to it."""

from collections.abc import Callable
from dataclasses import dataclass

from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.weights import Part, Weights
from saguaro.ops.rules import SIGMOID, SILU, Activation, Routing


@dataclass(frozen=True)
class Mlp:
    """The gated MLP of Llama: down(activation(gate(x)) * up(x))."""

    units: int  # transformers' intermediate_size
    activation: Activation = SILU

    def build(self, weights: Weights) -> Step:
        norm = build_norm(weights, "ffn_norm")
        share = self.build_share(weights)
        return lambda run, x: run.all_reduce(share(run, norm(run, x)))

    def build_share(self, weights: Weights, suffix: str = "") -> Step:
        """This rank's share of the output, from an input that is already normalised."""
        gate, up, down = self.parts(weights, suffix)
        gate_up = weights.projection(gate, up)
        out = weights.projection(down)

        def step(run: Run, x: Value) -> Value:
            activated = run.ops.gate(run.project(x, gate_up), self.activation)
            return run.project(activated, out)

        return step

    def parts(self, weights: Weights, suffix: str) -> tuple[Part, Part, Part]:
        own = [weights.shard.aligned_share(self.units)]
        return (
            Part(f"ffn_gate{suffix}", (self.units, weights.hidden), own),
            Part(f"ffn_up{suffix}", (self.units, weights.hidden), own),
            Part(f"ffn_down{suffix}", (weights.hidden, self.units), columns=own),
        )


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Every rank routes alike, and holds some units of every expert."""

    expert: Mlp
    count: int
    routing: Routing
    has_selection_bias: bool = False
    has_expert_scales: bool = False
    shared: Mlp | None = None  # runs for every token, behind a sigmoid gate

    def build(self, weights: Weights) -> Step:
        norm = build_norm(weights, "ffn_norm")
        routed = self.build_routed(weights)
        shared = self._build_shared(weights, self.shared) if self.shared else None

        def step(run: Run, x: Value) -> Value:
            x = norm(run, x)
            share = routed(run, x, x)
            if shared:
                share = run.ops.add(share, shared(run, x))
            return run.all_reduce(share)

        return step

    def build_routed(self, weights: Weights) -> Callable[[Run, Value, Value], Value]:
        """This rank's share of the output, from the experts' input and the router's."""
        # Rounding the router would change which experts run.
        router = weights.projection(Part("ffn_gate_inp", (self.count, weights.hidden)), kind="exact")
        weights = weights.of_experts()
        routing = self.routing
        if self.has_selection_bias:
            routing = routing._replace(selection_bias=weights.vector(Part("exp_probs_b", (self.count,))))
        if self.has_expert_scales:
            routing = routing._replace(expert_scales=weights.vector(Part("ffn_down_exps.scale", (self.count,))))
        experts = weights.experts(self.count, routing.chosen, *self.expert.parts(weights, "_exps"))

        def step(run: Run, x: Value, router_input: Value) -> Value:
            router_logits = run.project(router_input, router)
            return run.ops.experts(x, router_logits, experts, routing, self.expert.activation)

        return step

    @staticmethod
    def _build_shared(weights: Weights, shared: Mlp) -> Step:
        share = shared.build_share(weights, "_shexp")
        gate = weights.projection(Part("ffn_gate_inp_shexp", (1, weights.hidden)), kind="exact")
        return lambda run, x: run.ops.multiply(share(run, x), run.ops.activate(run.project(x, gate), SIGMOID))


@dataclass(frozen=True)
class MlpBesideExperts:
    """Gemma 4 adds an MLP's output to that of the experts. Each has a norm before and after, and the router has one."""

    mlp: Mlp
    experts: Experts

    def build(self, weights: Weights) -> Step:
        mlp = self.mlp.build(weights)
        routed = self.experts.build_routed(weights)
        after_mlp = build_norm(weights, "post_ffw_norm_1")
        before_experts = build_norm(weights, "pre_ffw_norm_2")
        after_experts = build_norm(weights, "post_ffw_norm_2")
        before_router = build_norm(weights, "ffn_gate_inp.scale")
        router_scale = weights.hidden**-0.5

        def step(run: Run, x: Value) -> Value:
            share = routed(run, before_experts(run, x), run.scale(before_router(run, x), router_scale))
            return run.ops.add(after_mlp(run, mlp(run, x)), after_experts(run, run.all_reduce(share)))

        return step
