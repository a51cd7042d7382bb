"""Teaching a model to ignore a shortcut, and testing whether that worked."""
