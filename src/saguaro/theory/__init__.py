"""The paper's formulas, without torch."""
