"""Where keys, values and states live: pages, page tables and batches. Integers only."""
