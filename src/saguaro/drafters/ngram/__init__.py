"""Drafts without a model, by copying: it finds where the text has ended like this before, and proposes what followed.

It looks in the sequence's own text (`lookup.py`) and in earlier replies (`replies.py`), as SuffixDecoding does
(arXiv 2411.04975). `speculator.py` is how it runs alone, and `drafter.py` how it runs beside a model or ahead.
"""
