"""The commands. Each checks its options, hands the work down, and returns one of the `results`."""
