"""Finding what recurs in the data, from a reference network's patch tokens and with no model."""
