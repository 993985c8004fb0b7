"""Steers speculation: measures the rounds, forecasts each configuration's speed, and takes the fastest."""
