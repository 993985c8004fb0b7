"""Interleaved timing of the modes and of other servers."""
