"""Warnings about poor accuracy, and about classes that seem matched to the wrong outputs."""

import shlex
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from eclad_rapids.errors import some_of

_FEW_OUTPUTS = 10
_MIN_ACCURACY_FEW_OUTPUTS = 0.9
_MIN_ACCURACY_MANY_OUTPUTS = 0.5
_CONVINCING = 0.6  # the share of their images that reassigned classes must get right
_DISTRUST = "Until then, do not trust the concepts' classes or importances."


def accuracy_warnings(
    classes: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    outputs: Sequence[int],
    n_outputs: int,
) -> list[str]:
    """Warn of poor predictions. `classes` holds positions in `names` and `outputs`."""
    correct = predicted == np.take(outputs, classes)
    recalls = np.bincount(classes, correct) / np.bincount(classes)
    accuracy = correct.mean()
    chance = 1 / n_outputs
    # Average over classes, or a model that always predicts the largest class would look good.
    is_near_chance = recalls.mean() < min(chance + 0.1, 3 * chance)
    level = None
    if accuracy < chance:
        level = "below chance"
    elif is_near_chance:
        level = "near chance"
    opening = f"The model's accuracy on these images is {accuracy:.0%}"
    if level == "near chance" and accuracy > recalls.mean() + 0.01:
        opening += f", or {recalls.mean():.0%} if each class counts alike"
    opening += f", {level}." if level else "."

    if (better := _better_outputs(classes, predicted, np.array(outputs), n_outputs)) is not None:
        pairs = ",".join(f"{name}={output}" for name, output in zip(names, better, strict=True))
        return [
            f"{opening} Some classes seem to be matched to the wrong outputs, since it would be "
            f"{(predicted == better[classes]).mean():.0%} with --class-map {shlex.quote(pairs)} "
            f"--overwrite. {_DISTRUST}"
        ]
    min_accuracy = (
        _MIN_ACCURACY_FEW_OUTPUTS if n_outputs <= _FEW_OUTPUTS else _MIN_ACCURACY_MANY_OUTPUTS
    )
    found = []
    if level:
        found.append(
            f"{opening} Check that it is the trained classifier, that --size, --mean and --std "
            f"are those of its training, and --class-map. {_DISTRUST}"
        )
    elif accuracy < min_accuracy:
        found.append(
            f"The model's accuracy on these images is only {accuracy:.0%}. A model that has not "
            "converged gives vague concepts. Check --size, --mean and --std, or train for longer."
        )
    if missed := [names[position] for position in np.flatnonzero(recalls == 0).tolist()]:
        found.append(
            f"The model recognises no image of {some_of(missed)}, so concepts say little about "
            "how it would. Check the labels and --class-map."
        )
    return found


def _better_outputs(
    classes: np.ndarray, predicted: np.ndarray, outputs: np.ndarray, n_outputs: int
) -> np.ndarray | None:
    """Find the output for each class that fits the predictions best, if it is clearly better."""
    shape = (len(outputs), n_outputs)
    positions = np.arange(len(outputs))
    confusion = sparse.csr_array((np.ones(len(classes)), (classes, predicted)), shape)
    # The current pairs win ties, and make sure that a full matching exists.
    current = sparse.csr_array((np.full(len(outputs), 0.5), (positions, outputs)), shape)
    _, best = min_weight_full_bipartite_matching(confusion + current, maximize=True)
    is_moved = best != outputs
    affected = is_moved[classes]
    n_moved = is_moved.sum()
    before, after = ((predicted == table[classes])[affected].sum() for table in (outputs, best))
    # Reassigning a class can always make one of its images right, so only the others count.
    others = affected.sum() - n_moved
    is_convincing = others > 0 and after - n_moved >= _CONVINCING * others and after >= 2 * before
    return best if is_convincing else None
