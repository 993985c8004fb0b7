"""The CUDA back end: Triton kernels, cuBLAS and CUDA graphs. Under TRITON_INTERPRET=1 it also runs on a CPU."""
