"""The checks, one to a file. Each judges what an audit has measured, without PyTorch."""
