"""Saguaro against llama.cpp and its forks: speed, start and fidelity."""
