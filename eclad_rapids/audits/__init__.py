"""Evidence about a finished run: whether the model, and the concepts, can be trusted."""
