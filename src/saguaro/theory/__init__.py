"""The formulas that the engine runs, without torch."""
