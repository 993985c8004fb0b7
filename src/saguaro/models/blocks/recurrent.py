"""The mixers that keep a state of fixed size, whatever the length of the sequence."""

from dataclasses import dataclass

from saguaro.models.blocks.run import MixerSteps, Run, Value
from saguaro.models.blocks.weights import Cut, Part, Weights
from saguaro.models.shard import Shard
from saguaro.ops.rules import DeltaRule, StateShape


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta net, a linear attention. `DeltaRule` in ops/rules.py describes its arithmetic."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the kernel size of its convolution
    is_tiled: bool = False  # value heads take the key heads in turn, rather than in groups of neighbours

    def __str__(self) -> str:
        return f"{self.key_heads} delta-net key heads"

    def divides_among(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def cache(self, shard: Shard) -> StateShape:
        channels = self._channels // shard.size
        return StateShape(channels, self.taps, self.value_heads // shard.size, self.key_dim, self.value_dim)

    def build(self, weights: Weights) -> MixerSteps:
        hidden = weights.hidden
        layer = weights.layer
        shard = weights.shard
        assert layer is not None
        key_width = self.key_heads * self.key_dim
        value_width = self.value_heads * self.value_dim
        own_heads = self._own_value_heads(shard)
        own_keys = [shard.share(key_width)]
        own_values = _widened(own_heads, self.value_dim)
        # The convolution's channels are the queries, then the keys, then the values.
        own_channels = [*own_keys, *_shifted(own_keys, key_width), *_shifted(own_values, 2 * key_width)]
        inputs = weights.projection(
            Part("attn_qkv", (self._channels, hidden), own_channels),
            Part("attn_gate", (value_width, hidden), own_values),
            Part("ssm_beta", (self.value_heads, hidden), own_heads),
            Part("ssm_alpha", (self.value_heads, hidden), own_heads),
        )
        rule = DeltaRule(
            taps=weights.vector(Part("ssm_conv1d", (self._channels, self.taps), own_channels)),
            rates=weights.vector(Part("ssm_a", (self.value_heads,), own_heads)),
            step_bias=weights.vector(Part("ssm_dt", (self.value_heads,), own_heads)),
            norm=weights.vector(Part("ssm_norm", (self.value_dim,))),
            eps=weights.eps,
            key_heads=self.key_heads // shard.size,
            is_tiled=self.is_tiled,
        )

        def mix(run: Run, x: Value) -> Value:
            return run.ops.delta_net(run.project(x, inputs), run.caches[layer], rule)

        return MixerSteps(mix, weights.projection(Part("ssm_out", (hidden, value_width), columns=own_values)))

    @property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def _own_value_heads(self, shard: Shard) -> Cut:
        """The value heads that read this rank's key heads."""
        if not self.is_tiled:
            return [shard.share(self.value_heads)]
        own = shard.share(self.key_heads)
        return [range(tile + own.start, tile + own.stop) for tile in range(0, self.value_heads, self.key_heads)]


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution over a few positions, with one gate before it and one after."""

    channels: int
    taps: int  # the kernel size

    def __str__(self) -> str:
        return f"{self.channels} convolution channels"

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.channels

    def cache(self, shard: Shard) -> StateShape:
        return StateShape(len(shard.aligned_share(self.channels)), self.taps)

    def build(self, weights: Weights) -> MixerSteps:
        layer = weights.layer
        assert layer is not None
        own = weights.shard.aligned_share(self.channels)
        # The projection gives the first gate, the second gate and the signal, each with every channel.
        thirds = [run for third in range(3) for run in _shifted([own], third * self.channels)]
        inputs = weights.projection(Part("shortconv.in_proj", (3 * self.channels, weights.hidden), thirds))
        kernel = Part("shortconv.conv", (self.channels, self.taps), [own])
        taps = weights.vector(kernel)
        bias = weights.bias(kernel)

        def mix(run: Run, x: Value) -> Value:
            ops = run.ops
            projected = run.project(x, inputs)
            before, after, signal = (ops.columns(projected, i * len(own), (i + 1) * len(own)) for i in range(3))
            convolved = ops.convolve(ops.multiply(before, signal), run.caches[layer], taps, bias)
            return ops.multiply(after, convolved)

        out = Part("shortconv.out_proj", (weights.hidden, self.channels), columns=[own])
        return MixerSteps(mix, weights.projection(out))


def _shifted(cut: Cut, offset: int) -> Cut:
    return [range(run.start + offset, run.stop + offset) for run in cut]


def _widened(cut: Cut, width: int) -> Cut:
    return [range(run.start * width, run.stop * width) for run in cut]
