"""Finding where a model does so poorly that no test of it means anything.

How good it must be beyond that is for the user to say, in a policy.
"""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from eclad_rapids.errors import some_of
from eclad_rapids.models.tasks import EMBEDDING, REGRESSION
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.answers import Answers
from eclad_rapids.runs.performance import performance_table

_LEAD = 0.1  # over chance, below which a model is near it
_CONVINCING = 0.6  # the share of their images that reassigned classes must get right
_DISTRUST = "Until then, do not trust the concepts' classes or importances."
_CHECK = "Check the weights, --size, --mean and --std"


class Shortfall(NamedTuple):
    """Holds a warning, and the classes that it is about unless that is the whole model."""

    text: str
    classes: tuple[str, ...] = ()


def _near_chance(n_choices: int) -> float:
    return min(1 / n_choices + _LEAD, 3 / n_choices)


def shortfalls(plan: Plan, answers: Answers, n_outputs: int) -> list[Shortfall]:
    """Say where a model with labels does no better than chance, or hardly so."""
    task = plan.task
    if not task.is_labelled:
        return []
    if task.has_accuracy:
        names, outputs = plan.class_names, plan.class_outputs
        return of_classifier(answers.classes(), answers.main_outputs(), names, outputs, n_outputs)
    table = performance_table(plan, answers)
    if task.name == EMBEDDING:
        measure, remedy = "nearest", "and that the folders differ"
        limit = min(1, _near_chance(plan.n_classes))
        opening = "The embedding is near chance at telling the images of"
    elif task.name == REGRESSION:
        measure, limit, remedy = "r2", _LEAD, "the order of --targets and the labels' units"
        opening = "The model explains under a tenth of the variance in"
    else:
        measure, limit, remedy = "auc", _near_chance(2), "and the order of --targets or --class-map"
        opening = f"The model is near chance, with an AUC under {limit:g}, for"
    poor = table.index[table[measure] < limit].tolist()
    text = f"{opening} {some_of(f'“{name}”' for name in poor)}. {_CHECK}, {remedy}."
    is_whole = task.name == REGRESSION or len(poor) == len(table)
    return [Shortfall(text, () if is_whole else tuple(poor))] if poor else []


def of_classifier(
    classes: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    outputs: Sequence[int],
    n_outputs: int,
) -> list[Shortfall]:
    """Judge a classifier's predictions. `classes` holds positions in `names` and `outputs`."""
    correct = predicted == np.take(outputs, classes)
    recalls = np.bincount(classes, correct) / np.bincount(classes)
    accuracy = correct.mean()
    chance = 1 / n_outputs
    # Average over classes, or a model that always predicts the largest class would look good.
    is_near_chance = recalls.mean() < _near_chance(n_outputs)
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
        text = (
            f"{opening} Some classes seem to be matched to the wrong outputs, since it would be "
            f"{(predicted == better[classes]).mean():.0%} with --class-map {shlex.quote(pairs)} "
            f"--overwrite. {_DISTRUST}"
        )
        return [Shortfall(text)]
    found = []
    if level:
        text = (
            f"{opening} Check that it is the trained classifier, that --size, --mean and --std "
            f"are those of its training, and --class-map. {_DISTRUST}"
        )
        found.append(Shortfall(text))
    if missed := tuple(names[position] for position in np.flatnonzero(recalls == 0).tolist()):
        text = (
            f"The model recognises no image of {some_of(missed)}, so concepts say little about "
            "how it would. Check the labels and --class-map."
        )
        found.append(Shortfall(text, missed))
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
