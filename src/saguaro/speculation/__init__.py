"""The paper's algorithm. Start with ahead.py, which is Algorithm 1."""
