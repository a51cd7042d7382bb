"""Scoring concepts against ground-truth masks."""
