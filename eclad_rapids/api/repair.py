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
from eclad_rapids._formatting import listed, percent
from eclad_rapids._progress import log
from eclad_rapids.api.results.audit import Audit
from eclad_rapids.api.results.repair import Repair
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.audits.request import masks_of_audit, policy_for
from eclad_rapids.backend.device import choose_device, open_device
from eclad_rapids.errors import some_of
from eclad_rapids.methods.original_inputs import inputs_of_run
from eclad_rapids.models.files.formats import refuse_model_file
from eclad_rapids.options.checks import AuditChoices, AuditOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.references.files import find_references
from eclad_rapids.repairs import rare_groups
from eclad_rapids.repairs.causes import Cause, choose_causes
from eclad_rapids.repairs.choice import Setting, best_repair
from eclad_rapids.repairs.division import divide_images, require_training_images
from eclad_rapids.repairs.donors import Donors, suspects_to_add
from eclad_rapids.repairs.fine_tuning import Schedule, most_images, schedule_for
from eclad_rapids.repairs.fresh_check import check_again, sample_to_check
from eclad_rapids.repairs.lesson import Lesson, folds_of
from eclad_rapids.repairs.masked_images import pinned, without_outlines
from eclad_rapids.repairs.new_weights import NewWeights, reserving
from eclad_rapids.repairs.outcome import conclude, finding_sentences
from eclad_rapids.repairs.outlining import Outliner
from eclad_rapids.repairs.paths import check_store_of, rare_groups_of
from eclad_rapids.repairs.proof import Proof
from eclad_rapids.repairs.what_is_left import FreshCheck
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.training.split import Part
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION


@takes_options(RepairOptions)
def repair(options: RepairOptions) -> Repair:
    """Teach a run's model to ignore some causes, and test whether that worked.

    A copy of the model learns from images into which they are pasted, or out of which they are
    taken, whatever the class. The proof uses other images and other edits, and a fresh check
    follows. The new weights have the old ones' keys. They go to `out` if the repair has worked,
    and else to a file beside it. If the call is interrupted after the training, calling again goes
    on from there.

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
    run.require_model()
    refuse_model_file(run.attributes["model"]["name"], "repair")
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
    plan, seed = run.plan, options.seed
    choices = AuditChoices(policy=options.policy, suspect=options.suspect)
    suspects = suspects_to_add(run, causes, choices, policy)
    with closing(open_device(choose_device(options.device), plan.settings.precision)) as device:
        cued = [cause.cued_class for cause in causes]
        division = divide_images(run, old, cued, options, most_images(options), device)
        outliner = Outliner(
            run,
            causes,
            device,
            own_images=lambda: old.images,
            load_model=partial(copy.deepcopy, old.module),
            references=partial(find_references, options.references),
        )
        train, test = (outliner.outlined(part.source, part.positions) for part in division)
        donors = Donors(plan, causes, [train], seed, suspects)
        edits = donors.make_edits(device)
        folds = folds_of(train.classes, division.train.units, seed)
        lesson = Lesson(plan, train, donors, donors.presence(train, edits, device), folds)
        own = without_outlines(old.images, np.arange(plan.n_images), len(causes))
        is_new = ~np.isin(run.store.read("image_digest"), division.train.digests)
        others = replace(donors, sets=[test, train], aspect_sets=[own.only(is_new), own])
        has = donors.presence(test, edits, device)
        proof = Proof(plan, causes, others.make_edits(device, for_proof=True), test, has, seed)

        schedule = schedule_for(options, len(train))
        request = _request(run, causes, schedule, division.train)
        if (record := weights.earlier(request)) is not None:
            log.info("%s already holds this repair's weights", weights.path)
        else:
            log.info("Training on %d images, with %d others for the proof", len(train), len(test))
            setting = Setting(old, 1 - run.is_wrong().mean(), schedule, out, options)
            module, chosen, attempts = best_repair(lesson, edits, setting, device)
            tried = [[each.method, each.worst_group] for each in attempts]
            record = request | {"method": chosen.method, "tried": tried, "outcome": None}
            weights.write(module, record, division.train.digests)
        new = weights.load()
        answers = proof.answers_of((old.module, new.module), division.test.units, device)
    sample = sample_to_check(run, division.train.digests)
    check, overlap = check_again(run, new, sample, check_store_of(out), options)
    fresh = FreshCheck(check, run, overlap, causes)
    lacking = rare_groups.to_collect(plan, causes, train, lesson.has)
    conclusion = conclude(answers, fresh, policy, rare_groups.collection_sentence(lacking))
    weights.write(new.module, record | {"outcome": conclusion.outcome}, division.train.digests)
    splits = {"train": (train, lesson.has), "test": (test, has)}
    origin = {"run": run.path, "old_weights": old.card.weights or old.card.name}
    return Repair(
        weights=weights.path,
        removed=tuple(subject for cause in causes for subject in cause.subjects),
        method=record["method"],
        **conclusion._asdict(),
        left=fresh.left,
        findings=[
            *finding_sentences(answers, policy.limits),
            *fresh.finding_sentences(),
            _method_sentence(record),
            *_flattery(old, division.test),
        ],
        groups=answers.group_table(),
        accuracy=answers.accuracy_table(),
        reliance=answers.reliance_table(),
        to_collect=lacking,
        rare_groups=rare_groups.write_rare_groups(rare_groups_of(out), plan, causes, splits),
        check=Audit(Run(check._run.path)),
        _answers=answers,
        _old_run=run,
        _settings=origin
        | {"method": record["method"], "training_images": len(train), "seed": seed},
    )


def _request(
    run: StoredRun, causes: Sequence[Cause], schedule: Schedule, train: Part
) -> dict[str, Any]:
    """Return what decides the new weights' values. They keep a record of it."""
    removed = [
        {
            "concept"
            if isinstance(cause.subject, int)
            else "thing"
            if cause.things
            else "aspect": cause.subject,
            "label": cause.label,
            "class": run.plan.class_names[cause.cued_class],
        }
        for cause in causes
    ]
    labels = train.source.classes if train.source.labels is None else train.source.labels
    return {
        "removed": removed,
        "edited": [[*cause.concepts, *cause.things, *cause.aspects] for cause in causes],
        "run": run.store.identity,
        "training": schedule._asdict() | {"images": len(train.positions)},
        "images": hashlib.sha256(train.digests.tobytes()).hexdigest(),
        "labels": hashlib.sha256(labels[train.positions].tobytes()).hexdigest(),
    }


def _method_sentence(record: dict[str, Any]) -> str:
    tried = listed([f"{percent(worst)} with {method}" for method, worst in record["tried"]])
    return f"The method is {record['method']}. In the validation, the worst group had {tried}."


def _flattery(old: Inputs, test: Part) -> list[str]:
    """Say how many of the proof's images the old model was trained on, if that is recorded."""
    digests = np.array(old.card.record.digests, np.uint64)
    seen = int(np.isin(test.digests, digests).sum())
    sentence = (
        f"The old model was trained on {seen:,} of the proof's images, which may flatter both "
        "models. Give new images with --test."
    )
    return [sentence] if seen else []
