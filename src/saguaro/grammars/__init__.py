"""Structured output: compiles schemas and grammars, and holds both models to them."""
