"""EAGLE-3 (Li, Wei, Zhang and Zhang, arXiv 2503.01840), in its authors' format and in that of `speculators`.

A row joins a token's embedding with the state of the position before it, and predicts the next token. That state
is made from three of the target's layers where the target has run, and is the head's own output further on.
"""

from dataclasses import dataclass, replace

from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonMapping
from saguaro.models.architecture import Architecture, MapLayers, Steps
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.run import Run, Step, Value, build_norm, unchanged
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Name, Part, Weights
from saguaro.models.config import Config
from saguaro.models.heads.head import Description, Head, checked_aux_layers, in_layers, require_equal
from saguaro.models.naming import SAFETENSORS, Naming, Stored
from saguaro.models.registry import bad_settings_explained, read_config
from saguaro.ops.rules import Matrix

# The role of the table that has, for each token that the head can draft, how much higher its id is in the target.
OFFSETS = "d2t"

_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_NAMES: Naming = {**SAFETENSORS, OFFSETS: Stored("d2t")}
_SPARE = ("t2d", "d2t", "verifier_", "rotary_emb")


@dataclass(frozen=True, kw_only=True)
class Eagle3(Head):
    draft_vocab: int
    norm_before_residual: bool  # the first layer adds to the normalised state
    norm_before_fc: bool  # one norm over all the auxiliary hidden states
    fc_norm: bool  # a norm for each
    norm_output: bool  # the next step takes the state after the final norm

    @property
    def state_width(self) -> int:
        return self.hidden

    def build(self, weights: Weights, map_layers: MapLayers = map) -> Steps:
        [embedding] = weights.projection(Part(EMBEDDING.role, (self.vocab, self.hidden)), kind="table")
        [head] = weights.projection(Part(HEAD.role, (self.draft_vocab, self.hidden)), kind="table")
        to_logits = self.logits_step(head)
        fuse = self._build_fusing(weights)
        first_layer = self._build_first_layer(weights.of_layer(0), embedding)
        layers = self.build_layers(weights, map_layers, first=1)
        final_norm = build_norm(weights, "output_norm")

        def read(run: Run) -> Value:
            state = fuse(run, run.ops.states())
            run.ops.emit(state)
            return run.ops.outputs(state)

        def forward(run: Run) -> Value:
            x = first_layer(run, run.ops.states())
            for layer in layers:
                x = layer(run, x, outputs_only=layer is layers[-1])
            normed = final_norm(run, x)
            run.ops.emit(normed if self.norm_output else x)
            return to_logits(run, normed)

        is_reduced = self.draft_vocab != self.vocab
        tables = {OFFSETS: weights.table(Part(OFFSETS, (self.draft_vocab,)))} if is_reduced else {}
        return Steps(forward, read, tables)

    def _build_fusing(self, weights: Weights) -> Step:
        """From the target's auxiliary hidden states to one state."""
        width = self.target_hidden
        norm_of_all = build_norm(weights, "input_norm", self.aux_width) if self.norm_before_fc else unchanged
        own_norms = []
        if self.fc_norm:
            own_norms = [build_norm(weights, f"fc_norm.{index}", width) for index in range(len(self.aux_layers.layers))]
        fc = weights.projection(Part("fc", (self.hidden, self.aux_width)))

        def step(run: Run, aux_layers: Value) -> Value:
            if own_norms:
                parts = [run.ops.columns(aux_layers, start, start + width) for start in range(0, self.aux_width, width)]
                aux_layers = run.concatenate([norm(run, part) for norm, part in zip(own_norms, parts, strict=True)])
            return run.project(norm_of_all(run, aux_layers), fc)

        return step

    def _build_first_layer(self, weights: Weights, embedding: Matrix) -> Step:
        """Its attention reads the embedding and the state side by side, and adds to the state."""
        embedding_norm = build_norm(weights, "attn_norm")
        state_norm = build_norm(weights, "hidden_norm")
        mix, out = self.layers[0].mixer.build(weights)
        feed_forward = self.layers[0].feed_forward.build(weights)

        def step(run: Run, state: Value) -> Value:
            ops = run.ops
            normed = state_norm(run, state)
            mixed = mix(run, ops.join(embedding_norm(run, ops.embed(embedding)), normed))
            x = normed if self.norm_before_residual else state
            if len(self.layers) == 1:
                x, mixed = run.keep_output_rows(x, mixed)
            x = ops.add(x, run.project(mixed, out))
            return ops.add(x, feed_forward(run, x))

        return step


def is_eagle3(contents: JsonMapping) -> bool:
    named = str([contents.get("architectures"), contents.get("speculators_model_type")])
    return "eagle3" in named.lower() or ("draft_vocab_size" in contents and "speculators_model_type" not in contents)


def describe(contents: JsonMapping, target: Architecture) -> Description:
    nested = contents.get("eagle_config")
    config = Config({**(nested if isinstance(nested, dict) else {}), **contents})
    body = _body(contents)
    require_equal("target's width", config.size("target_hidden_size", body.hidden), target.hidden)
    require_equal("vocabulary's size", body.vocab, target.vocab)
    first = body.layers[0]
    assert isinstance(first.mixer, Attention)
    head = Eagle3.of(
        body,
        target,
        layers=(replace(first, mixer=replace(first.mixer, input_width=2 * body.hidden)), *body.layers[1:]),
        tied=False,
        logit_scale=config.number("logit_scale", 1),
        aux_layers=checked_aux_layers(_aux_layers(contents, len(target.layers)), target),
        draft_vocab=config.size("draft_vocab_size", body.vocab),
        **{switch: config.flag(switch) for switch in _SWITCHES},
    )
    return Description(head, _NAMES, in_layers, _SPARE)


def _aux_layers(contents: JsonMapping, depth: int) -> Json:
    """The layers whose inputs it reads. SpecForge, which keeps its list under eagle_config, counts by outputs."""
    if (inputs := contents.get(_AUX_LAYERS_KEY)) is not None:
        return inputs
    with bad_settings_explained():
        outputs = (contents.get("eagle_config") or {}).get(_AUX_LAYERS_KEY)
        return (2, depth // 2, depth - 3) if outputs is None else [layer + 1 for layer in outputs]


def _body(contents: JsonMapping) -> Architecture:
    if (layer := contents.get("transformer_layer_config")) is None:
        # The authors' code takes any config for Llama's.
        own = {key: value for key, value in contents.items() if key not in (*_SWITCHES, "logit_scale", "auto_map")}
        return read_config(own | {"model_type": "llama"})[1]
    kind = layer.get("model_type", "qwen3") if isinstance(layer, dict) else layer
    if kind not in ("llama", "qwen3"):
        raise ModelError(f"its layers are those of {kind!r}, and only llama's and qwen3's are supported")
    return read_config(layer | {"model_type": kind})[1]


def renamed(key: str) -> str:
    """The authors' name for the one layer is `midlayer`."""
    return key.removeprefix("model.").replace("midlayer.", in_layers(Name("", 0)))
