"""Reading a finished run. Nothing here imports PyTorch."""
