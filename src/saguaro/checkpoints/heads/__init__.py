"""The files of drafting heads, which are opened for a target."""
