"""The method of `check-data`, which reads the images and finds no concepts."""
