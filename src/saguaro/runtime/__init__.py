"""One model ready to run."""
