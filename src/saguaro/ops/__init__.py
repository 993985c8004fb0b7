"""All arithmetic, behind one Backend."""
