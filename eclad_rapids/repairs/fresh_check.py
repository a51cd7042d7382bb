"""Checking a repaired model as the old one was checked, on a sample of the same images."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.audit import complete_audit
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.audits.thing_tests import Inventory
from eclad_rapids.comparison.overlap import Overlap, measure_overlap
from eclad_rapids.comparison.review_transfer import carry_review
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.methods.extract import complete_run
from eclad_rapids.models.weights import fingerprint
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.options.shared import WorkerOptions
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.output import Output
from eclad_rapids.references.files import NONE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import MISSING, USED
from eclad_rapids.store.group import read_attributes
from eclad_rapids.verdicts.stored import SECTION

_IMAGES, _MIN_PER_CLASS = 128, 12


def sample_to_check(run: StoredRun, trained_on: np.ndarray) -> np.ndarray:
    """Draw some of the run's images of each class.

    Those in which things were sought come first, and of them those with other digests.
    """
    rng = random_generator(run.plan.settings.seed, Stream.REPAIR_CHECKED_IMAGES)
    is_trained_on = np.isin(run.store.read("image_digest"), trained_on)
    is_unsearched = np.ones(run.plan.n_images, bool)
    for thing in run.things:
        is_unsearched[thing.searched] = False
    order = np.lexsort((rng.random(run.plan.n_images), is_trained_on, is_unsearched))
    per_class = max(_MIN_PER_CLASS, _IMAGES // run.plan.n_classes)
    return np.sort(pd.Series(order).groupby(run.classes()[order]).head(per_class).to_numpy())


def check_again(
    run: StoredRun, repaired: Inputs, sample: np.ndarray, path: Path, options: RepairOptions
) -> tuple[StoredAudit, Overlap]:
    """Extract and audit with the run's own settings, masks, groups and policy.

    An earlier check of the same weights goes on or stays, with any review of its own.
    """
    log.info("Checking the new model on %d of the run's images", len(sample))
    earlier = (read_attributes(path) or {}).get("model", {}).get("fingerprint")
    out = Output(path, overwrite=earlier != fingerprint(repaired.module))
    images = replace(repaired.images, digests=None).subset(sample.tolist())
    settings = run.plan.settings
    if run.traits.uses_lads:  # Nothing here reads them again.
        settings = replace(settings, descriptors="recompute")
    plan = replace(run.plan, settings=replace(settings, jpeg_decoder="host"), n_images=len(sample))
    model, weights = repaired.source.model, repaired.source.weights
    with open_pool(options) as pool:
        module, _ = repaired.source.load()  # A worker rearranges the module that it gets.
        inputs = replace(repaired, module=module, images=images)
        complete_run(out, plan, inputs, pool, None)
    where = {field.name: getattr(options, field.name) for field in fields(WorkerOptions)}
    origin: dict[str, Any] = {"model": model, "weights": weights, "transform": options.transform}
    origin["data"] = options.data if run.image_root is None else None
    arguments: dict[str, Any] = (
        where | origin | {"policy": options.policy, "suspect": options.suspect}
    )
    if not run.traits.overlapping:  # Those methods take no seeds.
        arguments["seeds"] = 0
    audited = run.attributes.get(SECTION)
    had_references = (audited or {}).get("references") in (USED, MISSING)
    arguments["references"] = options.references if had_references else NONE
    known = _things_in(run, sample) if run.things else None
    complete_audit(
        path, AuditOptions(path, **arguments), reuse=True, predecessor=audited, known=known
    )
    checked = StoredRun.open(path)
    overlap = measure_overlap(run, checked)
    if options.carry_review:
        carry_review(run, checked, overlap)
    return StoredAudit(StoredRun.open(path)), overlap


def _things_in(run: StoredRun, sample: np.ndarray) -> Inventory | None:
    """Return what the run's audit has found in some of its images, if it has searched them."""
    details = run.attributes[SECTION]
    things = [thing.moved_to(sample, np.arange(len(sample))) for thing in run.things]
    same = [(a, b) for a, b in details["same"] if not (a.isdecimal() or b.isdecimal())]
    return Inventory(things, [], same) if details["references"] == USED else None
