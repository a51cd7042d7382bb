"""Synthetic data, training, and scoring concepts against ground truth."""
