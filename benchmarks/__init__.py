"""The benchmarks. Run them with `python -m benchmarks` from the repository's root."""
