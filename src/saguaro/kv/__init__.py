"""Where keys and values live: pages, page tables and batches. Integers only."""
