"""Architectures, checkpoints and the one decoder. Nothing here knows of speculation."""
