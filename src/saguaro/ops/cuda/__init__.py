"""The CUDA back end: Triton kernels, replayed as CUDA graphs. Under TRITON_INTERPRET=1 it also runs on a CPU.

It is batch-invariant: every sum is added in an order that the model and the row's position decide, and never the
other rows of the pass. Start with backend.py, then ops.py, which names the kernel of each op.
"""
