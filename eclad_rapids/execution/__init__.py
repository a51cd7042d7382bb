"""Mapping work over blocks of images, in this process or on dask workers, with resume."""
