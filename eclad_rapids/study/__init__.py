"""Grids of runs: generate, train, extract and validate."""
