"""Embedding models and rerankers. sentence-transformers runs them, and these modules check and batch its inputs."""
