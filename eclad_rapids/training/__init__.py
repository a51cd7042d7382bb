"""Training a classifier, for users who have none and for studies."""
