"""NumPy or CuPy, the DLPack bridge to PyTorch, and late imports of the GPU libraries."""
