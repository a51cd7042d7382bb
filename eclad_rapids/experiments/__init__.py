"""The experiment engine: it pairs images, edits them, runs the model and measures the effects."""
