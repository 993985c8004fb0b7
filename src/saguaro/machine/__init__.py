"""The hardware, and where on it each model runs."""
