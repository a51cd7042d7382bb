"""`compare`: what differs between two runs, as a page and as JSON."""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from eclad_rapids._files import make_folder, replacing
from eclad_rapids._formatting import records
from eclad_rapids._progress import log
from eclad_rapids.api.results.comparison import Comparison
from eclad_rapids.api.results.run import refresh_run, reopen_run
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.finding import DOUBT
from eclad_rapids.comparison.blind_spots import FEW_IMAGES, blind_spots
from eclad_rapids.comparison.causes import LETTERS, cause_table
from eclad_rapids.comparison.concepts import concept_changes
from eclad_rapids.comparison.findings import finding_changes
from eclad_rapids.comparison.overlap import measure_overlap, shared_images
from eclad_rapids.comparison.predictions import (
    accuracy_changes,
    changed_images,
    error_changes,
    shared_predictions,
)
from eclad_rapids.comparison.review_transfer import carry_review
from eclad_rapids.comparison.safety import safest
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.options.repairs import CompareOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.report.comparison_page import DOCUMENT, PAGE, check_folder, write_comparison_page
from eclad_rapids.runs.review import as_list
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import recorded_in_training

_MAX_UNSHOWN = 10


@takes_options(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Compare two runs on the images that they share, such as those of two checkpoints.

    Concepts and causes are matched by where they lie. It needs neither the models nor the images,
    and writes a page and a JSON file. No run changes, unless you ask for `carry_review`.

    Returns
    -------
    Comparison
        Which run is safer, and the causes, concepts, findings and predictions that differ.

    Examples
    --------
    >>> eclad.compare(run, run).outcome
    'same'
    """
    first, second = reopen_run(options.run_a), reopen_run(options.run_b)
    more = [reopen_run(each) for each in as_list(options.more_runs)]
    for each in (first, second, *more):
        each.require_model()
    for run in (second, *more):
        _require_same_task(first, run)
    _require_fit_for_table([first, second, *more], options)
    if options.fail_on and not first.plan.task.has_answers:
        raise InputError(f"--fail-on does not apply to runs of {first.plan.task.title}. Drop it.")
    untested = [run.path for run in (first, second) if not run.is_audited]
    if untested and options.fail_on:
        raise InputError(
            f"--fail-on needs the findings of both runs. Run `eclad audit` on {untested[0]} first."
        )
    names = (run.path.name.removesuffix(".zarr") for run in (first, second))
    folder = Path(options.out or Path("stores", "-vs-".join(names))).absolute()
    check_folder(folder, (first, second))
    positions = shared_images(first, second)
    predictions = shared_predictions(first, second, positions)
    overlap = measure_overlap(first, second)
    make_folder(folder)
    carried = carry_review(first, second, overlap) if options.carry_review else []
    if carried:
        log.info("%s takes over the review of %s", second.path, some_of(carried))
        refresh_run(options.run_b)
        second = StoredRun.open(second.path)
    audits = [] if untested else [StoredAudit(run) for run in (first, second)]
    every = [*audits, *map(StoredAudit, more)]
    overlaps = {
        (a, b): overlap if b == 1 else measure_overlap(every[a]._run, every[b]._run)
        for a, b in combinations(range(len(every)), 2)
    }
    best = safest(every, overlaps) if every else None
    concepts = concept_changes(first, second, overlap, audits)
    findings = finding_changes(audits, overlap, concepts)
    images = changed_images(first, second, predictions)
    result = Comparison(
        folder=folder,
        safer=None if best is None else LETTERS[best],
        causes=cause_table(every, overlaps),
        concepts=concepts,
        findings=findings,
        accuracy=accuracy_changes(first.plan.task, predictions),
        errors=error_changes(first, second, positions),
        images=images,
        wrong_in_both=predictions.query("not (correct_a or correct_b)").reset_index(drop=True),
        carried=carried,
        warnings=[
            *_warnings(first, second, untested, predictions),
            *_audit_warnings(audits, positions),
            *_unshown(findings),
        ],
        _blind_spots=list(blind_spots((first, second), positions, audits, len(images))),
        _runs=(first, second),
        _outcomes=[audit.outcome for audit in audits],
        _audits=every,
        _n_shared=len(predictions),
        _fail_on=options.fail_on,
    )
    for warning in result.warnings:
        log.warning("%s", warning)
    write_comparison_page(result)
    with replacing(folder / DOCUMENT) as partial:
        # The folder gets sent on, and paths name users.
        files = {"run_a": first.path.name, "run_b": second.path.name, "report": PAGE}
        partial.write_text(json.dumps(result._document() | files, indent=2, allow_nan=False))
    return result


def _require_fit_for_table(runs: list[StoredRun], options: CompareOptions) -> None:
    if len(runs) == 2:
        return
    if len(runs) > len(LETTERS):
        raise InputError(f"`compare` takes up to {len(LETTERS)} runs. Leave some out.")
    if options.fail_on or options.carry_review:
        raise InputError("--fail-on and --carry-review take two runs. Compare them in pairs.")
    if untested := [run.path for run in runs if not run.is_audited]:
        raise InputError(
            f"Several runs are compared by their causes. Run `eclad audit` on {untested[0]}."
        )


def _require_same_task(first: StoredRun, second: StoredRun) -> None:
    old, new = first.plan.task, second.plan.task
    if old.title != new.title:
        raise InputError(
            f"{first.path} is a run of {old.title}, and {second.path} one of {new.title}. Give "
            "two runs of the same task."
        )
    if old.targets != new.targets:
        raise InputError(
            f"One run has the outputs {some_of(old.targets)}, and the other "
            f"{some_of(new.targets)}. Make both with the same --targets."
        )


def _warnings(
    first: StoredRun, second: StoredRun, untested: list[Path], predictions: pd.DataFrame
) -> Iterator[str]:
    if not first.plan.task.has_answers:
        yield "Without labels, an embedding's concepts can only be compared by where they lie."
    elif untested:
        yield (
            f"There is no audit of {some_of(dict.fromkeys(path.name for path in untested))}, so "
            "only importances are compared, and no findings. Run `eclad audit` for those."
        )
    methods = [run.plan.settings.method for run in (first, second)]
    if methods[0] != methods[1]:
        yield (
            f"The runs are of --method {' and '.join(methods)}, so a concept may differ although "
            "the models do not."
        )
    if len(predictions) < FEW_IMAGES:
        yield f"The runs share only {len(predictions)} images, in which few changes can show."
    labels = [predictions[f"class_{side}"].str.split("|").map(frozenset) for side in "ab"]
    if relabelled := int((labels[0] != labels[1]).sum()):
        yield (
            f"{relabelled:,} of the shared images have another class in each run. Each model is "
            "judged by its own run's classes."
        )


def _audit_warnings(audits: list[StoredAudit], positions: Sequence[np.ndarray]) -> Iterator[str]:
    for audit, shared in zip(audits, positions, strict=False):
        name = audit._run.path.name
        for check in audit.checks:
            if check["kind"] == "whole-image" and check["outcome"] == DOUBT:
                yield f"Some findings of {name} cannot be compared. {check['text']}"
        if (is_seen := recorded_in_training(audit._run)) is not None and is_seen[shared].any():
            yield (
                f"The model of {name} was trained on {is_seen[shared].sum():,} of the "
                f"{len(shared):,} shared images, or on their twins. That flatters its accuracy."
            )


def _unshown(findings: pd.DataFrame) -> Iterator[str]:
    """Say where two outcomes differ, although the measurements cannot be told apart."""
    for row in records(findings[findings["change"].isna()].head(_MAX_UNSHOWN)):
        old, new = (row[f"outcome_{side}"] or "no finding" for side in "ab")
        yield (
            f"One finding went from {old} to {new}: {row['cause']}. But the two models cannot be "
            "told apart in that."
        )
