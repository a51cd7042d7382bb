"""Scores of what a method marks, against the masks of what decides the class."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

import eclad_rapids as eclad
from eclad_rapids.api.results.run import reopen_run
from eclad_rapids.options.shared import MaskOptions
from eclad_rapids.runs.ground_truth import find_masks
from eclad_rapids.runs.things import unpacked
from eclad_rapids.sources.mask_legend import read_legend
from eclad_rapids.sources.windows import resize_labels

Scores = dict[str, float | None]

_CUTOFFS = (0.1, 0.3, 0.5, 0.7)  # of the importance, for a method that labels every pixel
_STRONG_FROM = 0.3
_NEAR = 4  # pixels
_PART_FROM = 0.1  # the share of a letter's marked pixels that makes a concept one of its parts


@dataclass(frozen=True)
class Truth:
    """Where the things that decide the class are, in a run's images."""

    masks: np.ndarray  # boolean (image, y, x)
    classes: pd.Series  # each image's class, by name

    @classmethod
    def of(
        cls, run: eclad.Run, folder: Path | None, unmasked: list[str], important: list[int] | None
    ) -> "Truth":
        images = np.arange(len(run.images))
        files = find_masks(reopen_run(run), folder, unmasked, images)
        legend = read_legend(
            files.folder, MaskOptions(important=important), map(files.census, images)
        )
        primitives = np.stack([files.read(i, run.settings["size"], legend) for i in images])
        return cls(np.isin(primitives, list(legend.important)), run.images["class"])

    @property
    def has_mask(self) -> np.ndarray:
        return self.masks.any(axis=(1, 2))

    @property
    def marked_classes(self) -> set[str]:
        """The classes in which most images have something marked, such as the kinds of defect."""
        shares = pd.Series(self.has_mask).groupby(self.classes).mean()
        return set(shares.index[shares > 0.5])

    def scores(self, found: np.ndarray) -> Scores:
        """Score boolean (image, y, x) masks. A thing is `touched` if any of its pixels is found."""
        has_mask = self.has_mask
        shared = (found & self.masks).sum(axis=(1, 2))[has_mask]
        ious = pd.Series(shared / (found | self.masks).sum(axis=(1, 2))[has_mask])
        classes = self.classes[has_mask].to_numpy()
        is_sound = ~self.classes.isin(self.marked_classes).to_numpy()
        return {
            "IoU": ious.mean(),
            **ious.groupby(classes).mean().add_prefix("IoU "),
            **(ious > 0).groupby(classes).mean().add_prefix("touched "),
            "area marked": found[has_mask].mean(),
            "sound marked": found[is_sound].any(axis=(1, 2)).mean() if is_sound.any() else None,
        }


def concept_scores(run: eclad.Run, truth: Truth) -> Scores:
    """Score the union of the concepts that speak for the marked classes.

    ECLAD labels every pixel, so it is given the cutoff of importance that suits it best.
    """
    concepts, labels = run.concepts, run.read("labels")
    concepts = concepts[concepts["evidence_for"].isin(truth.marked_classes)]
    cutoffs = [0.0] if run.settings["method"] == "evidence" else _CUTOFFS
    choices = (concepts.index[concepts["importance"].abs() >= cutoff] for cutoff in cutoffs)
    best = max((truth.scores(np.isin(labels, chosen)) for chosen in choices), key=iou_of)
    return best | {"concepts": len(run.concepts)}


def cause_scores(audit: eclad.Audit, truth: Truth) -> Scores:
    """Score the outlines that `find` saves of the marked classes' causes, where they are given."""
    run, found = audit.run, np.zeros_like(truth.masks)
    things, labels = {thing.id: thing for thing in reopen_run(run).things}, run.read("labels")
    for cause in audit.causes:
        is_given = run.images["predicted_name"].isin(truth.marked_classes & {*cause["classes"]})
        if cause["id"] in things:
            cells = unpacked(things[cause["id"]].outlines.at(np.arange(len(found))))
            found |= resize_labels(cells, found.shape[1:]) & is_given.to_numpy()[:, None, None]
        elif cause["id"].isdecimal() and is_given.any():
            found |= labels == int(cause["id"])
    return truth.scores(found)


def iou_of(scores: Scores) -> float:
    return scores["IoU"] or 0.0


def primitive_scores(run: eclad.Run, truth: Truth) -> Scores:
    """Score the concepts of a synthetic set one by one.

    `least near` is the lowest share of a strong concept's pixels that lie near an important
    primitive. `parts` is the most concepts into which one class's letter is cut.
    """
    concepts, labels = run.concepts, run.read("labels")
    near = np.stack([ndimage.distance_transform_edt(~mask) <= _NEAR for mask in truth.masks])
    strong = concepts.index[concepts["importance"].abs() >= _STRONG_FROM]
    parts = []
    for name in run.class_names:
        is_own = (truth.classes == name).to_numpy()
        on_letter = pd.Series(labels[is_own][truth.masks[is_own]])
        shares = on_letter[on_letter.isin(concepts.index)].value_counts(normalize=True)
        parts.append((shares >= _PART_FROM).sum())
    validation = eclad.validate(run)
    return {
        "least near": min((near[labels == concept].mean() for concept in strong), default=None),
        "parts": max(parts),
        "IC, px": validation.per_pixel.ic,
        "IC": validation.summed.ic,
    }
