"""What the docs' figures are measured with, by subject. `python -m benchmarks` lists the commands."""
