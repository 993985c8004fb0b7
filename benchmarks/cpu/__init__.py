"""The engine and its kernels on a CPU."""
