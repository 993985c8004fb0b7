"""DFlash (Chen, Liang and Liu, arXiv 2602.06036), which drafts a block of tokens in one pass, and DFlash 2.

Its *context* is the target's states, from which every layer makes keys and values. A *block* is the newest token
and then mask tokens. It attends to the context and to itself, and each masked row gives the token at its own position.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.architecture import Architecture, MapLayers, Steps
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.feed_forward import Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.weights import Part, Weights
from saguaro.models.config import Config
from saguaro.models.heads.head import Description, Head, checked_aux_layers, in_layers, require_equal
from saguaro.models.naming import SAFETENSORS, Naming, Stored
from saguaro.models.registry import bad_settings_explained, read_config
from saguaro.models.usual import SLIDING
from saguaro.ops.rules import CAUSAL

# The roles of the selector's tables, which have a vector for each token.
PREDECESSORS, SUCCESSORS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"

_MAX_BLOCK = 64
_OWN_KEYS = ("auto_map", "is_causal", "output_multiplier", "final_logit_softcapping", "input_embedding_scale")
_NAMES: Naming = {
    **SAFETENSORS,
    # Even a file that holds these two was trained with the target's.
    "token_embd": "target.embed_tokens",
    "output": "target.lm_head",
    **{role: (Stored(role), Stored(f"{role}.weight")) for role in (PREDECESSORS, SUCCESSORS)},
    **{role: Stored(role) for role in ("attention_conv.base_kernel", "mlp_conv.base_kernel")},
}
_SPARE = ("embed_tokens", "lm_head", "rotary_emb")


@dataclass(frozen=True)
class Convolution:
    """DFlash 2 puts one along the block before a mixer or an MLP, and another after. Each row adjusts their taps."""

    taps: int
    group_size: int  # channels that share an adjustment

    def build_around(self, weights: Weights, role: str, inner: Step) -> Step:
        hidden = weights.hidden
        base = weights.table(Part(f"{role}.base_kernel", (2 * self.taps * hidden,)))
        before, after = (weights.constant(half.tolist()) for half in base.reshape(2, -1))
        width = self.taps * hidden // self.group_size
        projection = weights.projection(Part(f"{role}.kernel_projection", (2 * width, hidden)))

        def step(run: Run, x: Value) -> Value:
            ops = run.ops
            changes = run.project(x, projection)
            x = ops.convolve_block(x, ops.columns(changes, 0, width), before)
            return ops.convolve_block(inner(run, x), ops.columns(changes, width, 2 * width), after)

        return step


@dataclass(frozen=True)
class Selector:
    """DFlash 2 adds a term to each of a row's best logits, for how well that token follows the one before."""

    rank: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class DFlash(Head):
    block_size: int
    mask_token: int
    convolution: Convolution | None = None
    selector: Selector | None = None

    def build(self, weights: Weights, map_layers: MapLayers = map) -> Steps:
        embedding, to_logits = self.build_embedding_and_head(weights)
        indices = range(len(self.layers))
        layers = list(map_layers(lambda index: self._build_layer(weights.of_layer(index), self.layers[index]), indices))
        final_norm = build_norm(weights, "output_norm")
        projection = None
        tables = {}
        if self.selector:
            rank = self.selector.rank
            projection = weights.projection(Part("candidate_selector.hidden_projection", (rank, self.hidden)))
            tables = {role: weights.table(Part(role, (self.vocab, rank))) for role in (PREDECESSORS, SUCCESSORS)}
        embedding_scale = self.embedding_factor(weights)

        def forward(run: Run) -> Value:
            x = run.scale(run.ops.embed(embedding), embedding_scale)
            for layer in layers:
                x = layer(run, x)
            x = final_norm(run, run.ops.outputs(x))
            if projection:
                run.ops.emit(run.project(x, projection))
            return to_logits(run, x)

        return Steps(forward, self._build_reading(weights), tables)

    def _build_reading(self, weights: Weights) -> Callable[[Run], Value]:
        """The pass that makes keys and values of the target's states, and so adds rows to the context."""
        fc = weights.projection(Part("fc", (self.hidden, self.aux_width)))
        norm = build_norm(weights, "hidden_norm")
        stores = [_attention(layer).build_storing(weights.of_layer(index)) for index, layer in enumerate(self.layers)]

        def read(run: Run) -> Value:
            context = norm(run, run.project(run.ops.states(), fc))
            for store in stores:
                store(run, context)
            return run.ops.outputs(context)

        return read

    def _build_layer(self, weights: Weights, layer: Layer) -> Step:
        assert isinstance(layer.feed_forward, Mlp)
        before_attention = build_norm(weights, "attn_norm")
        before_mlp = build_norm(weights, "ffn_norm")
        mix, out = layer.mixer.build(weights)
        attention = self._around(weights, "attention_conv", lambda run, x: run.project(mix(run, x), out))
        mlp = self._around(weights, "mlp_conv", layer.feed_forward.build_share(weights))

        def step(run: Run, x: Value) -> Value:
            x = run.ops.add(x, attention(run, before_attention(run, x)))
            return run.ops.add(x, mlp(run, before_mlp(run, x)))

        return step

    def _around(self, weights: Weights, role: str, inner: Step) -> Step:
        return self.convolution.build_around(weights, role, inner) if self.convolution else inner


def is_dflash(contents: JsonMapping) -> bool:
    is_named = "dflash_config" in contents or "dflash" in str(contents.get("architectures")).lower()
    return is_named and "speculators_model_type" not in contents


def describe_in_speculators(contents: JsonMapping, target: Architecture) -> Description:
    """The `speculators` package has the same head under other keys. It embeds a block without the target's scale."""
    config = Config(contents)
    config.refuse("sample_from_anchor")
    if config.size("draft_vocab_size", 32000) != target.vocab:
        raise ModelError(f"a DFlash head is supported only if its draft_vocab_size is the target's {target.vocab}")
    with bad_settings_explained():
        layer = contents["transformer_layer_config"]
        own = {
            "num_target_layers": len(target.layers),
            "target_layer_ids": [index - 1 for index in contents["aux_hidden_state_layer_ids"]],
            "block_size": config.get("block_size", 8),
            "mask_token_id": config.get("mask_token_id"),
            "is_causal": False if config.flag("sliding_window_non_causal") else None,
        }
        authors_form = {
            **layer,
            "use_sliding_window": SLIDING in (layer.get("layer_types") or ()),
            "dflash_config": own,
        }
    return describe(authors_form, replace(target, embedding_scale=1.0, scales_by_width=False))


def describe(contents: JsonMapping, target: Architecture) -> Description:
    with bad_settings_explained():
        config = Config({**contents, **(contents.get("dflash_config") or {})})
    body = read_config({key: contents[key] for key in contents.keys() - _OWN_KEYS} | {"model_type": "qwen3"})[1]
    require_equal("width", body.hidden, target.hidden)
    require_equal("vocabulary's size", body.vocab, target.vocab)
    require_equal("target's depth", config.count("num_target_layers"), len(target.layers))
    # The config names layers by their outputs and `AuxLayers` by their inputs, so the numbers differ by one.
    outputs = config.get("target_layer_ids") or _spread_layers(len(target.layers), len(body.layers))
    with bad_settings_explained():
        aux_layers = checked_aux_layers([layer + 1 for layer in outputs], target)
    size = config.size("block_size", 16, minimum=2, maximum=_MAX_BLOCK)
    head = DFlash.of(
        body,
        target,
        layers=tuple(_seeing_its_block(layer, index, size, config) for index, layer in enumerate(body.layers)),
        tied=target.tied,
        # The rows of the block are embedded as the target would embed them.
        embedding_scale=target.embedding_scale * config.number("input_embedding_scale", 1),
        scales_by_width=target.scales_by_width,
        logit_scale=config.number("output_multiplier", 1),
        logit_cap=max(0.0, config.number("final_logit_softcapping", 0)),
        aux_layers=aux_layers,
        block_size=size,
        mask_token=config.size("mask_token_id", minimum=0, maximum=target.vocab - 1),
        convolution=_convolution(config, body.hidden),
        selector=_selector(config, target.vocab),
    )
    return Description(head, _NAMES, in_layers, _SPARE)


def _spread_layers(target_depth: int, count: int) -> list[int]:
    """By default it reads a target's layer for each of its own, evenly from the second to the third last."""
    if count == 1:
        return [target_depth // 2]
    return [round(1 + index * (target_depth - 4) / (count - 1)) for index in range(count)]


def _seeing_its_block(layer: Layer, index: int, size: int, config: Config) -> Layer:
    """Unless the config says otherwise, a layer with a window is causal and the others see the whole block."""
    mixer = _attention(layer)
    kinds = config.get("layer_types")
    is_causal = config.get("is_causal", kinds[index] == SLIDING if kinds else mixer.window > 0)
    if not is_causal and 0 < mixer.window < size:
        raise ModelError(f"a window of {mixer.window} in a block of {size} is not supported")
    return replace(layer, mixer=replace(mixer, block=CAUSAL if is_causal else size))


def _convolution(config: Config, hidden: int) -> Convolution | None:
    if not config.flag("conv_kernel_size"):
        return None
    group_size = config.size("conv_group_size")
    if hidden % group_size:
        raise ModelError(f"the config has {hidden} channels in groups of {group_size}, which cannot be")
    return Convolution(config.size("conv_kernel_size", maximum=_MAX_BLOCK), group_size)


def _selector(config: Config, vocab: int) -> Selector | None:
    if not config.flag("selector_rank"):
        return None
    return Selector(config.size("selector_rank"), config.size("selector_top_k", maximum=vocab))


def _attention(layer: Layer) -> Attention:
    assert isinstance(layer.mixer, Attention)
    return layer.mixer
