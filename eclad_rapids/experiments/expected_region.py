"""The user's masks, which say where the evidence should lie."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.options.checks import AuditOptions, CheckOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.runs.ground_truth import find_masks
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.mask_legend import MaskLegend, read_legend
from eclad_rapids.sources.masks import MaskFiles, mask_folder
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.tasks.logit_location import MAP

_GROWTH = 0.02  # of the side, because a mask seldom holds all of a defect's rim and shadow


@dataclass(frozen=True)
class ExpectedRegion:
    """Says where the evidence should lie: within `margin` pixels of the important primitives."""

    masks: MaskFiles  # of all the run's images
    legend: MaskLegend
    margin: float
    size: tuple[int, int]  # of the model's input
    sample: np.ndarray  # the sorted positions of the images with masks that are audited

    def primitives(self, position: int) -> np.ndarray:
        return self.masks.read(position, self.size, self.legend)

    def marked(self, position: int) -> np.ndarray:
        """Return what an image's mask marks, which is nothing if it has no mask."""
        if self.masks.files[position] is None:
            return np.zeros(self.size, bool)
        return np.isin(self.primitives(position), list(self.legend.important))

    def unscored(self, position: int) -> np.ndarray:
        """Return the void in an image's mask, which counts as neither inside nor outside."""
        if not self.legend.void:
            return np.zeros(self.size, bool)
        return np.isin(self.primitives(position), list(self.legend.void))

    def grown(self, position: int) -> np.ndarray:
        """Return what an experiment takes out of an image: a little more than is marked."""
        if not (marked := self.marked(position)).any() or self.masks.is_loose:
            return marked
        return ndimage.distance_transform_edt(~marked) <= _GROWTH * max(marked.shape)

    @property
    def n_masks(self) -> int:
        return int(self.masks.is_given().sum())

    def fingerprint(self) -> str:
        """Return a hash that changes if the audited masks or their meaning do."""
        legend = (self.legend.white, sorted(self.legend.important), sorted(self.legend.void))
        sha = hashlib.sha256(repr((self.n_masks, self.sample.tolist(), legend)).encode())
        for position in self.sample:
            sha.update(self.masks.content(position))
        return sha.hexdigest()


def asks_for_masks(options: AuditOptions | CheckOptions) -> bool:
    """Say whether any option needs masks. Refuse it if the masks are to be ignored."""
    values = (options.masks, options.important, options.void, options.margin, options.fail_above)
    is_asked_for = bool(options.unmasked) or any(value is not None for value in values)
    if is_asked_for and options.ignore_masks:
        raise InputError("--ignore-masks goes with no other option about masks. Drop one of them.")
    return is_asked_for


def expected_region(run: StoredRun, options: AuditOptions, per_class: int) -> ExpectedRegion | None:
    """Find the masks, if an option asks for them or they lie beside the data."""
    is_asked_for, plan = asks_for_masks(options), run.plan
    if is_asked_for and not run.traits.locates_evidence:
        raise InputError(
            f"A run of --method {plan.settings.method} has no map of the evidence to compare "
            "with masks. Drop the options about masks, or give a run of --method evidence or eclad."
        )
    if is_asked_for and not plan.task.has_answers:
        raise InputError(
            f"A run of {plan.task.title} has no answers whose evidence could lie in a mask. Drop "
            "the options about masks, or put the images into a folder for each class."
        )
    may_look = run.traits.locates_evidence and plan.task.has_answers and not options.ignore_masks
    if is_asked_for:
        return _read_masks(run, options, per_class)
    if not (may_look and _has_masks_beside(run)):
        warn_if_given(options, "mask_type", "without masks")
        return None
    try:
        return _read_masks(run, options, per_class)
    except InputError as error:
        raise InputError(f"{error} To go on without masks, add --ignore-masks.") from error


def _read_masks(run: StoredRun, options: AuditOptions, per_class: int) -> ExpectedRegion:
    plan = run.plan
    everything = np.arange(plan.n_images)
    files = find_masks(run, options.masks, options.unmasked, everything, some_suffice=True)
    with_mask = everything[files.is_given()]
    if not len(with_mask):
        raise InputError(f"No image has a mask in {files.folder}. Check --masks and --unmasked.")
    log.info("%d of the %d images have a mask in %s", len(with_mask), plan.n_images, files.folder)
    sample = with_mask[at_most_per_class(run.classes()[with_mask], per_class, plan.settings.seed)]
    counts = map(files.census, sample)
    legend = read_legend(files.folder, options, counts, all_matter=plan.task.is_spatial)
    if plan.task.form == MAP and options.important is None and legend.white is None:
        legend = _for_segmenter(legend, run)
    size = plan.preprocessing.size
    # Coarse layers blur the evidence, so pixels near a mask count as inside.
    margin = math.hypot(*size) / 10 if options.margin is None else options.margin
    return ExpectedRegion(files, legend, float(margin), size, sample)


def _for_segmenter(legend: MaskLegend, run: StoredRun) -> MaskLegend:
    """Keep the values that stand for a segmenter's classes, as far as that is known."""
    plan, things = run.plan, set(legend.important)
    if plan.labels_every_pixel and legend.background is not None:
        return legend._replace(important=things | {legend.background}, background=None)
    are_outputs = things <= set(range(run.attributes["model"]["n_outputs"]))
    are_outputs &= legend.background == plan.logit_location.background == 0
    # A class that a survey has left out is one that the model misses, so its value must count.
    if (
        are_outputs
        and not plan.task.is_surveyed
        and set() < things & set(plan.class_outputs) < things
    ):
        log.info("Taking the masks' values for the model's outputs. --important chooses others.")
        return legend._replace(important=things & set(plan.class_outputs))
    return legend


def _has_masks_beside(run: StoredRun) -> bool:
    root = run.image_root
    is_in_folder = root is not None and root.is_dir() and mask_folder(None, root) != root
    return is_in_folder or run.annotations is not None
