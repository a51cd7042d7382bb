"""Pages and pictures, made from a store alone."""
