"""Which outcomes to draft ahead for."""
