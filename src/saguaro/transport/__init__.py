"""Carries the speculator's calls to another thread, process or host."""
