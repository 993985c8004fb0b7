"""One module for each stage. Its `run` takes the size, a scratch folder and the results to write to."""
