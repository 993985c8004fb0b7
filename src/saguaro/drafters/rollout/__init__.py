"""Drafting on a GPU, where whole branches run before the host looks at them."""
