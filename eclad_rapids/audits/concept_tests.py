"""Testing every concept on the model, and measuring the signs of those that it uses."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.audits.pictures import concept_pictures
from eclad_rapids.audits.session import Arrays, AuditSession, Measured
from eclad_rapids.checks import artefact, concepts
from eclad_rapids.experiments.draw import Schedule
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.signs import measure_signs
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.runs.outcomes import COLUMNS, CONFIRMED, INCONCLUSIVE, UNTESTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present

_IMAGES_FOR_SIGNS = 24
_RANKED = 10  # how many of the most important concepts `agreement` is about
_NO_PAIRS = (
    "No pair could be formed. That takes an image in which the model gives the concept's class, "
    "and two {}."
)
_EVERYWHERE = (
    "Exchanging it has an effect, but it is as common in other classes. The effect may come from "
    "whatever else lies in its place."
)


def try_first_concepts(session: AuditSession, chosen: Collection[int]) -> Measured:
    """Paste some concepts in and take them out. The others stay untested."""
    schedules = {test: each for test, each in _schedules(session).items() if test[1] in chosen}
    _run_until_clear(session, schedules)
    table = _outcomes(session.run, session.experiments.effects, session.setup.limits)
    table.loc[~table.index.isin(chosen), ["outcome", "reason"]] = UNTESTED, ""
    return _as_measured(session, table)


def _run_until_clear(session: AuditSession, schedules: Mapping[Test, Schedule]) -> None:
    def is_open(effect: Effect) -> bool:
        # Pairing the same images again says no more about whether an effect is real.
        has_more = effect.pairs < schedules[effect.test].per_lap
        return has_more and concepts.CHECK.is_open(effect, session.setup.limits)

    session.experiments.run("Testing the concepts", schedules, is_open)


def _as_measured(session: AuditSession, table: pd.DataFrame) -> Measured:
    """Return a table of outcomes as arrays, with pictures of its first concepts' experiments."""
    arrays: Arrays = {name: (_storable(table[name]), ("concept",)) for name in COLUMNS}
    pictures = concept_pictures(session, _in_order(session.run, table))
    return Measured({"has_experiments": True}, arrays) | pictures


def _in_order(run: StoredRun, table: pd.DataFrame) -> list[int]:
    return replace(run.summary, experiments=table).report_order.tolist()


def try_concepts(session: AuditSession, twin_groups: np.ndarray) -> Measured:
    """Paste each concept in and take it out. Go on with those whose signs make them suspects."""
    run, experiments, limits = session.run, session.experiments, session.setup.limits
    _run_until_clear(session, schedules := _schedules(session))
    signs = _signs(session, _seeming_causes(run, experiments.effects, limits), twin_groups)
    suspects = [(CONCEPT, c) for c, row in signs.items() if artefact.may_be_shortcut(row, limits)]
    is_suspect_open = partial(artefact.CHECK.is_open, limits=limits)  # type: ignore[call-arg]
    experiments.run(
        "Testing artefacts", {each: schedules[each] for each in suspects}, is_suspect_open
    )

    table = _outcomes(run, experiments.effects, limits)
    found = Measured({"artefacts": [signs[c] for c in _in_order(run, table) if c in signs]})
    return found | removal(run, experiments.effects) | _as_measured(session, table)


def _carriers(worker: ExperimentWorker) -> pd.DataFrame:
    """List the first images that hold each `concept`, and are given its class."""
    run, rank = worker.run, worker.draw.rank
    given = run.answers.clearly_given()
    classes = np.array(list(map(run.summary.class_to_test, range(run.n_concepts))), int)
    table = pd.DataFrame({"concept": [], "image": []}, dtype=int)
    for rows, areas in run.areas():
        entries = areas.tocoo()
        images, found = entries.row.astype(int) + rows.start, entries.col.astype(int)
        is_kept = is_present(entries.data, run.plan) & np.isfinite(rank[images])
        if is_kept.any():
            is_kept &= given[images, classes[found]] > 0
            new = pd.DataFrame({"concept": found[is_kept], "image": images[is_kept]})
            table = pd.concat([table, new])
            table = table.iloc[np.argsort(rank[table["image"]], kind="stable")]
            table = table.groupby("concept").head(worker.setup.limits.max_pairs)
    return table.assign(output=np.take(run.plan.class_outputs, classes[table["concept"]]))


def _schedules(session: AuditSession) -> dict[Test, Schedule]:
    draw = session.experiments.draw
    return {
        (CONCEPT, concept): draw.regions(CONCEPT, concept, *rows[["image", "output"]].to_numpy().T)
        for concept, rows in session.workers.call(_carriers).groupby("concept")
    }


def _outcomes(run: StoredRun, effects: Mapping[Test, Effect], limits: Limits) -> pd.DataFrame:
    """Return the table that `read_outcomes` reads back."""
    rows: list[dict[str, Any]] = []
    others = run.plan.task.words.donors
    for concept in range(run.n_concepts):
        tested_class = run.summary.class_to_test(concept)
        row = {"outcome": INCONCLUSIVE, "pairs": 0, "reason": _NO_PAIRS.format(others)}
        if (effect := effects.get((CONCEPT, concept))) is not None:
            outcome, reason = concepts.concept_outcome(effect, limits)
            if outcome == CONFIRMED and not run.summary.telling_concepts[concept, tested_class]:
                outcome, reason = INCONCLUSIVE, _EVERYWHERE
            valid = [
                each.effect.mean for each in effect.directions if concepts.is_valid(each, limits)
            ]
            row = {"outcome": outcome, "reason": reason, "effect": max(valid, default=np.nan)}
            row |= {name: np.nan if v is None else v for name, v in effect.figures().items()}
        rows.append(row | {"tested_class": tested_class})
    return pd.DataFrame(rows, columns=COLUMNS)


def _storable(column: pd.Series) -> np.ndarray:
    is_numeric = pd.api.types.is_numeric_dtype(column)
    return column.to_numpy() if is_numeric else np.array(column.tolist(), np.dtypes.StringDType())


def _seeming_causes(run: StoredRun, effects: Mapping[Test, Effect], limits: Limits) -> list[int]:
    """Return the confirmed concepts, and those that only the number of tests keeps from it."""
    return [
        concept
        for (edit, concept), effect in effects.items()
        if edit == CONCEPT and effect.units >= limits.min_units
        if run.summary.telling_concepts[concept, run.summary.class_to_test(concept)]
        if any(concepts.seems_used(each, limits) for each in effect.directions)
    ]


def _signs(
    session: AuditSession, chosen: list[int], twin_groups: np.ndarray
) -> dict[int, dict[str, Any]]:
    """Measure the signs of an artefact, in the first images of each concept's pairs."""
    parts, pairs = {}, session.experiments.trials.of((CONCEPT, c) for c in chosen).pairs
    for concept, rows in pairs.drop_duplicates(["target", "image"]).groupby("target"):
        # Twins have anything in the same place, with the same pixels. But a tag on images from a
        # fixed camera makes them all twins, and must still be seen.
        distinct = rows[~pd.Series(twin_groups[rows["image"]]).duplicated().to_numpy()]
        is_enough = len(distinct) >= session.setup.limits.min_units
        parts[concept] = (distinct if is_enough else rows).head(_IMAGES_FOR_SIGNS)
    records = session.experiments.map("Looking for artefacts", measure_signs, list(parts.values()))
    return {
        concept: {"concept": concept} | {name: np.asarray(v).item() for name, v in record.items()}
        for concept, record in zip(parts, records, strict=True)
    }


def removal(run: StoredRun, effects: Mapping[Test, Effect]) -> Measured:
    """Give the size of what taking each concept out does, and its rank correlation with RI."""
    taken, sham = np.full((2, run.n_concepts), np.nan)
    for concept in range(run.n_concepts):
        if (effect := effects.get((CONCEPT, concept))) is not None:
            taken[concept], sham[concept] = effect.take_out.shift, effect.take_out.sham_shift
    summary = run.summary
    top = summary.ranking[~np.isnan(taken[summary.ranking])][:_RANKED]
    # RI is a mean over pixels, so it is compared with the effect per pixel.
    per_pixel = taken[top] * summary.overall.presence[top] / summary.overall.area[top]
    importance = abs(summary.importance[top])
    is_defined = len(top) > 2 and np.ptp(importance) > 0 and np.ptp(per_pixel) > 0
    agreement = float(stats.spearmanr(importance, per_pixel).statistic) if is_defined else None
    arrays: Arrays = {"removal": (taken, ("concept",)), "random_removal": (sham, ("concept",))}
    return Measured({"agreement": agreement}, arrays)
