"""All that decides the output distribution."""
