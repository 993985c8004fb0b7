"""One file that carries the GPU benchmark to a host with only Python, torch, Triton and a C++ compiler."""
