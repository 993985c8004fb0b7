"""Everything that needs a GPU, in one command and with no network: python -m benchmarks.gpu"""
