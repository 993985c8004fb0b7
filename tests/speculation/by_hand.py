"""Steps the speculator of SSD without a channel."""

from saguaro.speculation.config import DraftParams


def propose(ahead, requests, params=None):
    """One round, which is interrupted at once. It still plans the next outcomes."""
    proposals = []
    ahead.run_round(requests, params or DraftParams(), 0, proposals.extend, is_interrupted=lambda: True)
    return proposals
