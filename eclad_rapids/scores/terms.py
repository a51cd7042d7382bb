"""The names that the two scores share with their results and pages."""

NO_DETECTION = -1  # the output of an image in which a detector finds nothing
ATTRIBUTIONS = (
    "Integrated Gradients",
    "Saliency",
    "Input × Gradient",
    "Deconvolution",
    "Guided Backpropagation",
)

# The verdicts of fairness that name no concept.
NO_EVIDENCE = "no evidence of a lean"
INCONCLUSIVE = "inconclusive"
DISAGREE = "the layers disagree"
INSEPARABLE = "the concepts cannot be told apart"


def leans_to(concept: str) -> str:
    """Word the verdict of fairness that names a concept."""
    return f"leans to {concept}"
