"""Comparing two runs on the images that they share."""
