"""Choosing the bounded set of images, or cases, that a run's report holds."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present

UNSURE_BELOW = 0.8  # the confidence under which a right answer is called unsure
_CLASS_EXAMPLES, _MAX_PER_CLASS = 1200, 4  # The first is for all classes together.
_MAX_NOTED = 200


def unsure_answers(run: StoredRun) -> np.ndarray:
    """Say for each image whether the model is right, but with little confidence."""
    can_be_unsure = any(outcome == "unsure" for outcome, *_ in run.plan.task.words.outcomes)
    return ~run.is_wrong() & (run.answers.confidence() < UNSURE_BELOW) & can_be_unsure


def class_examples(
    run: StoredRun, concepts_of_class: Sequence[Sequence[int]], is_available: np.ndarray
) -> list[list[int]]:
    """Choose a few images of each class: one that is typical of each of its first concepts.

    Right answers are preferred, and images of median confidence fill any places that are left.
    """
    classes, is_wrong, confidence = (
        run.classes(),
        run.is_wrong(),
        np.nan_to_num(run.answers.confidence()),
    )
    per_class = int(np.clip(_CLASS_EXAMPLES // run.plan.n_classes, 1, _MAX_PER_CLASS))
    wanted = np.array([[*each, *[-1] * per_class][:per_class] for each in concepts_of_class])
    areas = _areas_of(run, wanted[classes])
    candidates = np.flatnonzero(is_available & (classes >= 0))
    chosen: list[list[int]] = [[] for _ in concepts_of_class]
    groups = list(pd.Series(candidates).groupby(classes[candidates]))
    for position, members in groups[:_CLASS_EXAMPLES]:
        images = members.to_numpy()
        for area in areas[images].T[: len(images)]:
            values = area if area.any() else confidence[images]
            from_median = abs(values - np.median(values[area > 0] if area.any() else values))
            order = np.lexsort((from_median, is_wrong[images], area == 0))
            unused = (image for image in images[order].tolist() if image not in chosen[position])
            chosen[position].append(next(unused))
    return chosen


def concept_examples(
    run: StoredRun, concepts: Sequence[int], taken: Collection[int], is_available: np.ndarray
) -> dict[int, int]:
    """Choose an image for each concept: the one with most of it, if possible of those `taken`."""
    best = np.zeros((2, len(concepts)))  # the score, and the image
    is_taken = np.isin(np.arange(run.plan.n_images), list(taken))
    for rows, counts in run.areas() if concepts else ():
        entries = counts[:, list(concepts)].tocoo()
        images = entries.row + rows.start
        bonus = is_taken[images] * is_present(entries.data, run.plan) * run.plan.n_pixels
        scores = (entries.data + bonus) * is_available[images]
        found, order = np.zeros_like(best), np.argsort(scores, kind="stable")
        found[:, entries.col[order]] = scores[order], images[order]  # The last one stays.
        best = np.where(found[0] > best[0], found, best)
    return {
        concept: int(image)
        for concept, (score, image) in zip(concepts, best.T, strict=True)
        if score
    }


def _areas_of(run: StoredRun, concepts: np.ndarray) -> np.ndarray:
    """Return the areas of some concepts in each image, or 0 where one is absent or is −1."""
    areas = np.zeros(concepts.shape)
    for rows, counts in run.areas() if run.n_concepts else ():
        images = np.arange(counts.shape[0])
        found = np.column_stack([counts[images, each] for each in concepts[rows].clip(0).T])
        areas[rows] = found * (is_present(found, run.plan) & (concepts[rows] >= 0))
    return areas


def choose_cases(
    run: StoredRun, examples: Collection[int], count: int, is_available: np.ndarray
) -> list[int]:
    """Return the examples, images with a note, and `count` others, the hardest first.

    Up to half of the others are errors, and up to half of the rest are unsure. Each kind is taken
    from every class and split in turn. Random images, and then any others, fill what is left.
    """
    hardest, is_wrong = run.answers.hardest_first(), run.is_wrong()
    is_unsure = unsure_answers(run)
    shuffled = random_generator(run.plan.settings.seed, Stream.REPORT_CASES).permutation(hardest)
    is_chosen = np.zeros(run.plan.n_images, bool)
    is_chosen[[*examples, *_noted_images(run)]] = True
    is_chosen &= is_available
    groups = pd.DataFrame({"class": run.classes(), "split": run.splits()}).fillna("")

    def take(order: np.ndarray, limit: int) -> int:
        order = order[is_available[order] & ~is_chosen[order]]
        turn = groups.iloc[order].groupby(["class", "split"]).cumcount().to_numpy()
        taken = order[np.argsort(turn, kind="stable")[:limit]]
        is_chosen[taken] = True
        return len(taken)

    count -= take(hardest[is_wrong[hardest]], -(-count // 2))
    count -= take(hardest[is_unsure[hardest]], -(-count // 2))
    count -= take(shuffled[~(is_wrong | is_unsure)[shuffled]], count)
    take(hardest, count)
    return hardest[is_chosen[hardest]].tolist()


def _noted_images(run: StoredRun) -> list[int]:
    names = pd.Index(run.store.read("image_name").tolist())
    return np.flatnonzero(names.isin(list(run.review.images)))[:_MAX_NOTED].tolist()
