"""`eclad train`."""

from dataclasses import asdict

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.options.studies import TrainOptions


@with_flags(TrainOptions)
def train(arguments: Arguments) -> Outcome:
    """Train a classifier. Its weights file holds all that `extract` needs to know."""
    result = eclad.train(**arguments)
    out = result.weights
    text = f"Accuracy after {result.epochs} epochs: {result.train_accuracy:.1%} in training"
    if result.held_out_accuracy is not None:
        text += f", {result.held_out_accuracy:.1%} on {result.held_out_images} held-out images"
    return Outcome(asdict(result) | {"weights": str(out)}, f"{text}\nWeights: {out}")
