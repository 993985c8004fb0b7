"""The blocks that layers are made of: attention, MLPs, experts and the recurrent mixers.

A block is a frozen dataclass of sizes and switches. Its `build` asks a `Weights` for each tensor that it needs, and
returns a *step*: a function from the block's input to its output. So that one method defines the block's tensors,
their shapes, their sharding and its arithmetic. A tensor is asked for by its *role*, which is its name in GGUF.

The weight cache recognises a model by the `repr` of its blocks. If a block or a field is renamed or added, every
model that has that block is converted again at its next start.
"""
