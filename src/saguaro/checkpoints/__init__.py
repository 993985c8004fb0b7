"""Finds, reads and converts a model's files, and loads its weights."""
