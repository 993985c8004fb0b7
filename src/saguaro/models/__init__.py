"""What a model computes: its family, blocks and pass. It knows nothing of files or of speculation."""
