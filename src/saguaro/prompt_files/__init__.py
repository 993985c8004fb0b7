"""Reads files of prompts into rows: JSON, tables and plain text."""
