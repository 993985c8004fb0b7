"""One file for each family of models. Every `Family` that a file here declares is found; docs/models.md has a guide."""
