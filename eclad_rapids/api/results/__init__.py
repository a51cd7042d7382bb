"""What the commands return. These open without PyTorch, which only `Run.explain` then imports.

Each imports `report/` when it is first shown, since Matplotlib is slow to import too.
"""
