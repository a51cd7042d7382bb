"""What a model's predictions say about how its outputs were matched to the classes."""

import shlex
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from eclad_rapids.errors import some_of

_CONVERGED, _FEW_OUTPUTS, _POOR = 0.9, 10, 0.5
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
    accuracy, chance = correct.mean(), 1 / n_outputs
    # Each class counts alike, or always naming the largest would look good.
    is_near_chance = recalls.mean() < min(chance + 0.1, 3 * chance)
    level = "below chance" if accuracy < chance else "near chance" if is_near_chance else None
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
    found = []
    if level:
        found.append(
            f"{opening} Check that it is the trained classifier, that --size, --mean and --std "
            f"are those of its training, and --class-map. {_DISTRUST}"
        )
    elif accuracy < (_CONVERGED if n_outputs <= _FEW_OUTPUTS else _POOR):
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
    shape, positions = (len(outputs), n_outputs), np.arange(len(outputs))
    confusion = sparse.csr_array((np.ones(len(classes)), (classes, predicted)), shape)
    # The present pairs win ties, and make sure that a full matching exists.
    present = sparse.csr_array((np.full(len(outputs), 0.5), (positions, outputs)), shape)
    _, best = min_weight_full_bipartite_matching(confusion + present, maximize=True)
    is_moved = best != outputs
    affected, n_moved = is_moved[classes], is_moved.sum()
    before, after = ((predicted == table[classes])[affected].sum() for table in (outputs, best))
    # Any first image of a class can be made right, so only the others are evidence.
    others = affected.sum() - n_moved
    is_convincing = others > 0 and after - n_moved >= _CONVINCING * others and after >= 2 * before
    return best if is_convincing else None
