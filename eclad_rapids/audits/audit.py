"""Taking every check's measurements, and keeping them in the run's store."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._progress import log
from eclad_rapids.audits import confounders, uncertainty
from eclad_rapids.audits.class_tests import try_classes
from eclad_rapids.audits.concept_tests import removal, try_concepts
from eclad_rapids.audits.data_checks import check_data
from eclad_rapids.audits.join_tests import try_joins
from eclad_rapids.audits.knowledge import Knowledge, knowledge_for
from eclad_rapids.audits.mask_check import check_masks
from eclad_rapids.audits.pictures import thing_pictures
from eclad_rapids.audits.request import (
    Details,
    mask_options,
    policy_for,
    replaced_audit,
    request_of,
    standard_of,
    with_moved_boxes,
    with_options_of,
)
from eclad_rapids.audits.session import (
    Arrays,
    AuditSession,
    Measured,
    Opened,
    experimenting,
    journal_folder,
    journal_for,
    usual_per_class,
)
from eclad_rapids.audits.thing_tests import Inventory, take_inventory, try_things
from eclad_rapids.checks import concepts
from eclad_rapids.checks.artefact import roaming_concepts
from eclad_rapids.checks.check import Check
from eclad_rapids.checks.registry import CHECKS, own_edits
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import Pool
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.experiments.edits import EDITS
from eclad_rapids.experiments.expected_region import expected_region
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.worker import Setup
from eclad_rapids.methods.original_inputs import inputs_of_run
from eclad_rapids.methods.parts.hypotheses import MAX_PER_CLASS
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.sources.twins import merged_groups
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store
from eclad_rapids.verdicts.stored import SECTION

_THINGS_PER_CLASS = MAX_PER_CLASS + 2  # with its subject, and the union of its parts


def complete_audit(
    path: Path,
    options: AuditOptions,
    opened: Opened | None = None,
    *,
    reuse: bool,
    predecessor: Details | None = None,
    known: Inventory | None = None,
) -> None:
    """Audit a run. With `reuse`, keep its audit if that was made with the same options.

    Options that are not given are those of the run's last audit, or else of a `predecessor`, or
    else of the run that this one has replaced. Things that are `known` are not sought again.
    """
    with sole_writer(path.resolve()), ExitStack() as stack:
        run, store = StoredRun.open(path), Store.open_finished(path, writable=True)
        earlier = run.attributes.get(SECTION) or {}
        last = earlier or predecessor or replaced_audit(run, options)
        policy = policy_for(last, options.policy)
        policy.require_fit(run)
        options = with_options_of(last, with_moved_boxes(last, options, run), run)
        if reuse and not options.seeds:  # Its own default must not cost the run its stability.
            options = replace(options, seeds=earlier.get("seeds", 0))
        knowledge = knowledge_for(run, last, options, policy)
        setup = _setup(run, options, policy.limits, knowledge)
        request = request_of(options, setup) | knowledge.request()
        gates = standard_of(last, options, policy) | knowledge.details
        if reuse and earlier.get("request") == request:
            log.info("%s already holds this audit", path)
            store.update(**{SECTION: earlier | _as_json(gates)})
        else:
            if opened is None:
                inputs = inputs_of_run(run, options, setup.audited)
                opened = Opened(inputs, stack.enter_context(open_pool(options)))
            found = _measure(run, options, setup, opened, journal_for(run, request), known)
            details = found.details | found.picture_details() | gates | {"request": request}
            store.replace_section(SECTION, found.arrays | found.picture_arrays(), _as_json(details))
        shutil.rmtree(journal_folder(run), ignore_errors=True)


def _setup(run: StoredRun, options: AuditOptions, limits: Limits, knowledge: Knowledge) -> Setup:
    per_class = options.max_per_class or usual_per_class(run)
    region = expected_region(run, options, per_class)
    groups = uncertainty.resampling_units(run, options.group)
    return Setup(
        edits=EDITS | own_edits(),
        units=merged_groups(groups, *run.copies()),  # A copy or another tile is no second opinion.
        audited=np.array(at_most_per_class(run.classes(), per_class, run.plan.settings.seed)),
        only_audited=options.max_per_class is not None,
        region=region,
        limits=limits,
        glossary=knowledge.glossary,
        suspects={suspect.key: suspect for suspect in knowledge.suspects},
    )


def _as_json(details: dict[str, Any]) -> dict[str, Any]:
    """Turn NumPy's numbers into Python's, and undefined ones into None."""
    text = json.dumps(details, default=lambda number: number.item())
    return json.loads(text, parse_constant=lambda _: None)


def _measure(
    run: StoredRun,
    options: AuditOptions,
    setup: Setup,
    opened: Opened,
    journal: Journal,
    known: Inventory | None,
) -> Measured:
    """Take every measurement that the checks judge."""
    (inputs, pool), region = opened, setup.region
    checks = [check for check in CHECKS if check.applies_to(run.plan)]
    per_class = sum(len(check.edits) for check in checks) + (region is not None)
    per_class += len(setup.suspects) + (_THINGS_PER_CLASS if setup.glossary else 0)
    n_tests = per_class * run.plan.n_classes + run.n_concepts
    watch = Stopwatch()
    with collecting_fallbacks() as fallbacks:
        with experimenting(run, opened, setup, journal, n_tests, options.batch_size) as session:
            with watch.stage("data"):
                found = check_data(session, inputs.card.record)
            found |= _check_model(session, checks, found.arrays["twin_group"][0], watch, known)
            with watch.stage("intervals"):
                found |= _describe_concepts(session, options.group)
        stability = _stability(run, inputs, setup.audited, pool, options)
    trials = session.experiments.trials
    details = {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "n_tests": n_tests,
        "group": options.group,
        "seeds": options.seeds,
        "mask_options": region and mask_options(options, region),
        "fallbacks": as_attribute(fallbacks),
        "seconds": watch.seconds,
    }
    arrays: Arrays = {n: (v, ("trial", "variant")[: v.ndim]) for n, v in trials.arrays().items()}
    return found | Measured(details, arrays | {"stability": (stability, ("concept",))})


def _check_model(
    session: AuditSession,
    checks: list[Check],
    twin_groups: np.ndarray,
    watch: Stopwatch,
    known: Inventory | None,
) -> Measured:
    """Run the experiments on the masks, the concepts, the things and the whole image."""
    with watch.stage("masks"):
        found = check_masks(session)
    with watch.stage("references"):
        inventory, named = take_inventory(session, known)
    found |= named
    if concepts.CHECK not in checks:
        return found | removal(session.run, {}) | thing_pictures(session, inventory.things)
    with watch.stage("concepts"):
        found |= try_concepts(session, twin_groups)
    with watch.stage("things"):
        found |= try_things(session, inventory, found.details)
    roaming = roaming_concepts(found.details["artefacts"], session.setup.limits)
    with watch.stage("classes"):
        of_classes, findings = try_classes(session, checks, roaming)
        return found | of_classes | try_joins(session, inventory, findings)


def _describe_concepts(session: AuditSession, group: str | None) -> Measured:
    """Measure what the store alone shows: intervals, confounders and the causes of errors."""
    groups = uncertainty.resampling_units(session.run, group)
    low, high = uncertainty.importance_intervals(session, groups)
    arrays: Arrays = {
        "low": (low, ("concept",)),
        "high": (high, ("concept",)),
        "error_concept": (session.on_worker(confounders.concepts_behind_errors), ("run_image",)),
    }
    table = session.on_worker(confounders.confounders)
    return Measured({"confounders": table.to_dict("records")}, arrays)


def _stability(
    run: StoredRun, inputs: Inputs, audited: np.ndarray, pool: Pool, options: AuditOptions
) -> np.ndarray:
    if run.traits.overlapping:
        warn_if_given(options, "seeds", f"on a run of --method {run.plan.settings.method}")
    elif options.seeds and run.n_concepts:
        sample = replace(inputs, images=inputs.images.subset(audited.tolist()), kept=None)
        return uncertainty.stability(run, sample, audited, options.seeds, pool, options.batch_size)
    return np.full(run.n_concepts, np.nan)
