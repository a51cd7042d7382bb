"""Ground truth for detection: one record of it, and a reader for each format."""
