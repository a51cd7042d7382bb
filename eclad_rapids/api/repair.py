"""`repair`: from a run and its shortcuts to new weights, and the proof that they work."""

import copy
import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids.api.results.audit import Audit
from eclad_rapids.api.results.repair import Repair
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.audits.request import masks_of_audit, policy_for
from eclad_rapids.backend.device import choose_device, open_device
from eclad_rapids.errors import some_of
from eclad_rapids.methods.original_inputs import inputs_of_run
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.repairs.causes import Cause, choose_causes
from eclad_rapids.repairs.division import divide_images, require_training_images
from eclad_rapids.repairs.edits import edits_for
from eclad_rapids.repairs.fine_tuning import Schedule, fine_tune, most_images, schedule_for
from eclad_rapids.repairs.fresh_check import check_again, sample_to_check
from eclad_rapids.repairs.masked_images import pinned, with_located_masks, with_stored_masks
from eclad_rapids.repairs.new_weights import NewWeights, reserving
from eclad_rapids.repairs.outcome import FreshCheck, conclude, finding_sentences
from eclad_rapids.repairs.paths import check_store_of
from eclad_rapids.repairs.proof import Proof
from eclad_rapids.repairs.side_effects import without_side_effects
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.training.split import Part
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION


@takes_options(RepairOptions)
def repair(options: RepairOptions) -> Repair:
    """Teach a run's model to ignore some concepts or aspects, and test whether that worked.

    A copy of the model is fine-tuned on images into which they are pasted, or out of which they are
    taken, whatever the class. The proof uses other images, and a fresh check follows. The new
    weights have the old ones' keys. They go to `out` if the repair has worked, and else to a file
    beside it. If the call is interrupted after the fine-tuning, calling again goes on from there.

    Returns
    -------
    Repair
        The outcome, and the figures behind it.

    Examples
    --------
    >>> result = eclad.repair(
    ...     run, remove="frame", train=data, out="fixed.safetensors", model=model, steps=2
    ... )
    >>> result.failed  # Two steps and two images prove nothing.
    True
    >>> fixed = eclad.load_model("resnet10t", result.weights)
    """
    run = reopen_run(options.run)
    causes = choose_causes(run, options.remove, flagged=options.flagged)
    if not (is_path(options.train) or is_path(options.test)):
        warn_if_given(options, "pattern", "without a folder or a manifest in --train or --test")
    audited = run.attributes.get(SECTION) or {}
    policy = policy_for(audited, options.policy)
    policy.require_fit(run)
    # This refuses, before any training, if the fresh check could not be as strict as the audit.
    masks_of_audit(audited, AuditOptions(run.path))
    with reserving(out := Path(options.out).absolute()):
        log.info("Removing %s", some_of((cause.label for cause in causes), 20))
        return _repair(run, causes, out, policy, options)


def _repair(
    run: StoredRun, causes: list[Cause], out: Path, policy: Policy, options: RepairOptions
) -> Repair:
    old = inputs_of_run(run, options, sample_to_check(run, np.arange(0)))
    old = replace(old, images=pinned(old.images, run))
    weights = NewWeights(out, old, run, overwrite=options.overwrite)
    if options.train is None:
        remedy = "Give your training images with --train"
        require_training_images(run, old.card.record.digests, remedy)
    plan, seed, copy_of_old = run.plan, options.seed, partial(copy.deepcopy, old.module)
    with closing(open_device(choose_device(options.device), plan.settings.precision)) as device:
        cued = [cause.cued_class for cause in causes]
        division = divide_images(run, old, cued, options, most_images(options), device)
        train, test = (
            with_stored_masks(run, causes, part.source, part.positions)
            if part.source is old.images
            else with_located_masks(run, causes, part.source, part.positions, copy_of_old, device)
            for part in division
        )
        edits = edits_for(plan, causes, [train], device, seed)
        causes, edits, remarks = without_side_effects(plan, causes, edits, copy_of_old, device)
        sample = sample_to_check(run, division.train.digests)
        # The proof's donors are the run's, which are known to have the causes.
        donors = [part for part in (test, train) if part.source is old.images]
        donors = donors or [with_stored_masks(run, causes, old.images, sample)]
        proof = Proof(plan, causes, edits_for(plan, causes, donors, device, seed), test, seed)

        schedule = schedule_for(options, len(train))
        record = _record(run, causes, schedule, division.train)
        if weights.already_hold(record):
            log.info("%s already holds this repair's weights", weights.path)
        else:
            log.info("Training on %d images, with %d others for the proof", len(train), len(test))
            module = copy_of_old()
            fine_tune(module, run, train, edits, schedule, device)
            weights.write(module, record, division.train.digests)
        new = weights.load()
        answers = proof.answers_of((old.module, new.module), division.test.units, device)
    check, overlap = check_again(run, new, sample, check_store_of(out), options)
    conclusion = conclude(answers, FreshCheck(check, run, overlap), policy)
    weights.write(new.module, record | {"outcome": conclusion.outcome}, division.train.digests)
    origin = {"run": run.path, "old_weights": old.card.weights or old.card.name}
    remarks += _flattery(old, division.test)
    findings = [*finding_sentences(answers, check, policy.limits), *remarks]
    return Repair(
        weights=weights.path,
        removed=tuple(cause.subject for cause in causes),
        **conclusion._asdict(),
        findings=findings,
        accuracy=answers.accuracy_table(),
        reliance=answers.reliance_table(),
        check=Audit(Run(check._run.path)),
        _answers=answers,
        _settings=origin | record["training"],
    )


def _record(
    run: StoredRun, causes: Sequence[Cause], schedule: Schedule, train: Part
) -> dict[str, Any]:
    """Return what the new weights say about this repair. It decides their values."""
    removed = [
        {
            "concept" if cause.is_concept else "aspect": cause.subject,
            "label": cause.label,
            "class": run.plan.class_names[cause.cued_class],
        }
        for cause in causes
    ]
    labels = train.source.classes if train.source.labels is None else train.source.labels
    return {
        "removed": removed,
        "run": run.store.identity,
        "training": schedule._asdict() | {"images": len(train.positions)},
        "images": hashlib.sha256(train.digests.tobytes()).hexdigest(),
        "labels": hashlib.sha256(labels[train.positions].tobytes()).hexdigest(),
        "outcome": None,
    }


def _flattery(old: Inputs, test: Part) -> list[str]:
    """Say how many of the proof's images the old model was trained on, if that is recorded."""
    digests = np.array(old.card.record.digests, np.uint64)
    seen = int(np.isin(test.digests, digests).sum())
    sentence = (
        f"The old model was trained on {seen:,} of the proof's images, which may flatter both "
        "models. Give new images with --test."
    )
    return [sentence] if seen else []
