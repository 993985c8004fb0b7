"""What a GPU has to pass, with a model's own weights and kernels, before the model is served. Start with verdict.py."""
