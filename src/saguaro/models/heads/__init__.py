"""Heads: small models that draft from the target's hidden states. They are built from the same blocks as targets."""
