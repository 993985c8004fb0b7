"""Tensor parallelism over torch.distributed. Rank 0 alone decides what runs."""
