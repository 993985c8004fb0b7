"""What layers are made of. A block is data, and its `build` asks for its weights and returns its step.

That one method gives the block's tensors, their shapes, their sharding and its arithmetic. Tensors go
by their roles, which are their names in GGUF.
"""
