"""`--method evidence`: concepts made of the regions that carry the model's evidence."""
