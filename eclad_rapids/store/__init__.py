"""The Zarr store. stores/README.md specifies its format."""
