"""Gemma 4's assistant. Its layers have no keys or values, and attend to those in the target's own cache.

A row joins the target's embedding of a token with the state that chose that token. Every step of a round has the
position of the newest verified token.
"""

from dataclasses import dataclass, replace

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture, MapLayers, Steps
from saguaro.models.aux_states import AuxLayers
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.layer import Layer
from saguaro.models.blocks.run import Run, Value, build_norm
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Name, Part, Weights
from saguaro.models.config import Config
from saguaro.models.families import gemma4
from saguaro.models.family import Family
from saguaro.models.heads.head import Description, Head, in_layers, require_equal
from saguaro.models.naming import SAFETENSORS, Naming, Stored
from saguaro.models.registry import bad_settings_explained, find_family
from saguaro.models.usual import FULL

# The role of the table that lists each cluster's tokens, one cluster after another.
ORDERING = "masked_embedding.token_ordering"

_NAMES: Naming = {
    **SAFETENSORS,
    **gemma4.GEMMA4.names,
    EMBEDDING.role: "target.embed_tokens",
    HEAD.role: (Stored("lm_head.{kind}"), Stored("model.embed_tokens.{kind}")),
    "output_norm": "model.norm",
    ORDERING: Stored(ORDERING),
}
_SPARE = ("embed_tokens", "rotary_emb", "masked_embedding")


@dataclass(frozen=True)
class Clusters:
    """The vocabulary is cut into clusters, and only the tokens of the best few get logits."""

    count: int
    kept: int


@dataclass(frozen=True, kw_only=True)
class Assistant(Head):
    clusters: Clusters | None = None

    @property
    def state_width(self) -> int:
        return self.target_hidden

    @property
    def window(self) -> int:
        """Its windowed layers read the target's caches, so it needs no window of its own."""
        return 0

    def build(self, weights: Weights, map_layers: MapLayers = map) -> Steps:
        """With clusters the pass gives their scores, and also emits the input of the output matrix."""
        wide = self.target_hidden
        [embedding] = weights.projection(Part(EMBEDDING.role, (self.vocab, wide)), kind="table")
        embedding_scale = weights.rounded(wide**0.5)
        inward = weights.projection(Part("pre_projection", (self.hidden, 2 * wide)))
        outward = weights.projection(Part("post_projection", (wide, self.hidden)))
        layers = self.build_layers(weights, map_layers)
        final_norm = build_norm(weights, "output_norm")
        output = Part(HEAD.role, (self.vocab, self.hidden))
        tables = {}
        if self.clusters:
            scores = weights.projection(Part("masked_embedding.centroids", (self.clusters.count, self.hidden)))
            tables = {part.role: weights.table(part) for part in (output, Part(ORDERING, (self.vocab,)))}
        else:
            scores = weights.projection(output, kind="table")

        def forward(run: Run) -> Value:
            ops = run.ops
            x = run.project(ops.join(run.scale(ops.embed(embedding), embedding_scale), ops.states()), inward)
            for layer in layers:
                x = layer(run, x)
            x = final_norm(run, ops.outputs(x))
            ops.emit(run.project(x, outward))
            if self.clusters:
                ops.emit(x)
            return run.project(x, scores)

        return Steps(forward, None, tables)


def is_assistant(contents: JsonMapping) -> bool:
    return contents.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def describe(contents: JsonMapping, target: Architecture, family: Family) -> Description:
    if family not in (gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED):
        require_equal("target's architecture", "gemma4", family.model_types[0])
    config = Config(contents)
    with bad_settings_explained():
        own_family = find_family(contents["model_type"].removesuffix("_assistant"), lambda one: one.model_types)
        text = Config(contents["text_config"], own_family.defaults)
        layers = [_layer(text, index, kind, target) for index, kind in enumerate(gemma4.layer_kinds(text))]
        body = usual.model(text, layers, biased=usual.biases(text, "attention_bias"))
    require_equal("target's width", config.size("backbone_hidden_size", 1536), target.hidden)
    require_equal("vocabulary's size", body.vocab, target.vocab)
    aux_layers = AuxLayers((len(target.layers),), reads_cache=True)
    head = Assistant.of(body, target, tied=False, aux_layers=aux_layers, clusters=_clusters(config, body.vocab))
    return Description(head, _NAMES, _prefix, _SPARE)


def _layer(config: Config, index: int, kind: str, target: Architecture) -> Layer:
    """It reads the last of the target's layers that is of its own kind and has a cache."""
    alike: dict[int, Attention] = {}
    for source in target.caches():
        candidate = target.layers[source].mixer
        if isinstance(candidate, Attention) and (candidate.window == 0) == (kind == FULL):
            alike[source] = candidate
    if not alike:
        raise ModelError(f"it was made for another target: this one has no cache for {kind}")
    last = max(alike)
    theirs = alike[last]
    sizes = gemma4.layer_sizes(config, index, kind)
    mixer = gemma4.attention(config, sizes, kind, borrows_from=last)
    require_equal(f"head size in {kind}", mixer.head_dim, theirs.head_dim)
    require_equal(f"number of KV heads in {kind}", mixer.kv_heads, theirs.kv_heads)
    # With a block of 0, a row sees only the verified positions, and not even itself.
    mixer = replace(mixer, window=theirs.window, block=0)
    units = sizes.size("intermediate_size", config.size("intermediate_size"))
    return Layer(mixer, gemma4.feed_forward(config, units), has_post_norms=True, has_output_scale=True)


def _clusters(config: Config, vocab: int) -> Clusters | None:
    if not config.flag("use_ordered_embeddings"):
        return None
    count = config.size("num_centroids", 2048)
    if vocab % count:
        raise ModelError(f"the config has {vocab} tokens in {count} clusters, which cannot be")
    return Clusters(count, config.size("centroid_intermediate_top_k", 32, maximum=count))


def _prefix(name: Name) -> str:
    return "" if name.layer is None else f"model.{in_layers(name)}"
