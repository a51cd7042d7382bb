"""From findings to a verdict on every class, and the review that a person adds to it."""
