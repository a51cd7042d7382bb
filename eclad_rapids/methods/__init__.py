"""Concept extraction: what all methods share, and one subpackage for each."""
