"""Safetensors checkpoints that are already quantised. Each reader gives our blocks, with exactly the stored weights.

Such a matrix is several tensors: codes, scales and perhaps more. `scheme.py` reads the config, and `joining.py` puts
one entry in the place of those tensors. Activations are never quantised as the config may ask.
"""
