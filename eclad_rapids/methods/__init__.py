"""The methods of finding concepts, a folder each, and the `extract` and `explain` drivers."""
