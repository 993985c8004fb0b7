"""Measures this machine, and picks the mode and the split of the cores."""
