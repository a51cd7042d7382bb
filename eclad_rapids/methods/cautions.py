"""Reasons to doubt a finished run. They are logged, stored, and put at the top of the report."""

import numpy as np

from eclad_rapids.errors import some_of
from eclad_rapids.methods.inputs import Inputs
from eclad_rapids.store.group import Store

_CONVERGED_ACCURACY = 0.9
_TWELVE_BIT_WHITE = 16  # of 255, when 16 bits are taken for white


def cautions(store: Store, inputs: Inputs) -> list[str]:
    found = _about_accuracy(store.read("predicted_class") == store.read("image_class"), inputs)
    if inputs.trace.gives_probabilities:
        found.append(
            "The model ends in a softmax, whose gradients saturate where it is sure, so the "
            "importances lean on the few images where it is not. Return the logits instead."
        )
    if not store.read("relative_importance").any():
        found.append("No concept has any effect on the output. Check the model and --layers.")
    if store.read("examples/pixels").max() <= _TWELVE_BIT_WHITE:
        found.append(
            "The images are nearly black. For 12-bit data in 16-bit files, add "
            "--intensity-range 0,4095, unless the model was trained on them like this."
        )
    if inputs.skipped:
        found.append(
            f"{len(inputs.skipped)} unreadable images were skipped: {some_of(inputs.skipped, 20)}."
        )
    return found


def _about_accuracy(correct: np.ndarray, inputs: Inputs) -> list[str]:
    accuracy, chance = correct.mean(), 1 / inputs.trace.n_outputs
    if accuracy < chance:
        return [
            f"The model's accuracy on these images is {accuracy:.0%}, below chance. The classes "
            "are probably matched to the wrong outputs: set --class-map. Until then, do not "
            "trust the concepts' classes or importances."
        ]
    if accuracy < _CONVERGED_ACCURACY and inputs.trace.n_outputs <= 10:
        return [
            f"The model's accuracy on these images is only {accuracy:.0%}. A model that has not "
            "converged gives vague concepts. Check --size, --mean and --std, or train for longer."
        ]
    return []
