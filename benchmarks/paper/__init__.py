"""The paper's studies: hit rates on real models, and speeds in simulated model time."""
