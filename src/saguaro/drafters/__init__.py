"""Ways to guess tokens."""
