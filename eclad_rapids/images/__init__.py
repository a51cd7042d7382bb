"""Finding, decoding and preparing images."""
