"""Testing every concept on the model: paste it in and take it out, each against a sham."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids.audits import effects, exchange
from eclad_rapids.audits.pairs import (
    ROLES,
    Thumbnails,
    choose_carriers,
    choose_partners,
    thumbnails,
)
from eclad_rapids.audits.session import Arrays, AuditSession, Measured
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.outcomes import COLUMNS, CONFIRMED, INCONCLUSIVE
from eclad_rapids.runs.stored_run import StoredRun

_MAX_PICTURED = 20  # concepts
_NO_PAIRS = (
    "No pair could be formed. That takes an image in which the model gives the concept's class, "
    "and two to which it gives one other class."
)
_NO_PAIRS_WITHOUT = (
    "No pair could be formed. That takes an image in which the model gives the concept's class, "
    "and two that lack it."
)
_EVERYWHERE = (
    "Exchanging it has an effect, but it is as common in other classes. The effect may come from "
    "whatever else lies in its place."
)


def run_experiments(session: AuditSession) -> tuple[Measured, dict[int, pd.DataFrame]]:
    """Test each concept. Return the outcomes and pictures, and each confirmed concept's pairs."""
    run = session.run
    carriers, used = session.on_worker(choose_carriers, session.audited, session.only_audited)
    carriers = carriers.assign(unit=session.units[carriers["carrier"]])
    small = Thumbnails.joined(session.by_block("Pairing images", thumbnails, used, used, carriers))
    pairs = choose_partners(carriers, small, run.answers.sides)
    if len(pairs):
        task, arguments = exchange.exchange_concepts, (pairs, small.evidence)
        pairs = pd.concat(
            session.by_block("Testing the concepts", task, pairs["carrier"], *arguments)
        )
    by_concept = dict(iter(pairs.groupby("concept")))
    table = _outcomes(run, by_concept)
    arrays: Arrays = {name: (_storable(table[name]), ("concept",)) for name in COLUMNS}
    order = replace(run.summary, experiments=table).report_order.tolist()
    shown = [concept for concept in order if concept in by_concept][:_MAX_PICTURED]
    if shown:
        arrays |= _pictures(session, [effects.typical_pair(by_concept[c]) for c in shown], small)
    confirmed = {c: by_concept[c] for c in order if table.at[c, "outcome"] == CONFIRMED}
    return Measured({"has_experiments": True}, arrays), confirmed


def _outcomes(run: StoredRun, by_concept: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """Return the table that `read_outcomes` reads back."""
    rows: list[dict[str, Any]] = []
    no_pairs = _NO_PAIRS if run.plan.task.is_exclusive else _NO_PAIRS_WITHOUT
    telling = run.summary.telling_concepts
    for concept in range(run.n_concepts):
        tested_class = run.summary.class_to_test(concept)
        row = {"outcome": INCONCLUSIVE, "pairs": 0, "reason": no_pairs}
        if concept in by_concept:
            row = effects.judge(by_concept[concept])
        if row["outcome"] == CONFIRMED and not telling[concept, tested_class]:
            row |= {"outcome": INCONCLUSIVE, "reason": _EVERYWHERE}
        rows.append(row | {"tested_class": tested_class})
    return pd.DataFrame(rows, columns=COLUMNS)


def _storable(column: pd.Series) -> np.ndarray:
    is_numeric = pd.api.types.is_numeric_dtype(column)
    return column.to_numpy() if is_numeric else np.array(column.tolist(), np.dtypes.StringDType())


def _pictures(session: AuditSession, pairs: Sequence[Any], small: Thumbnails) -> Arrays:
    """Draw the variants of some pairs."""
    drawn, outlines = [], []
    for pair in pairs:
        (regions,) = session.run.regions(slice(pair.carrier, pair.carrier + 1))
        masks = exchange.pair_masks(session.run, pair, regions, small.evidence[pair.partner])
        drawn.append(exchange.drawn_variants(session.images, pair, masks))
        outlines.append(resize_labels(masks[0], drawn[-1].shape[1:3]))
    table = pd.DataFrame(pairs)
    return {
        "pair_concept": (table["concept"].to_numpy(), ("pair",)),
        "pair_images": (table[ROLES].to_numpy(), ("pair", "role")),
        "pair_mask": (np.array(outlines, np.uint8), ("pair", "y", "x")),
        "pair_pixels": (np.stack(drawn), ("pair", "variant", "y", "x", "colour")),
        "pair_odds": (np.array([effects.odds_of(pair) for pair in pairs]), ("pair", "variant")),
    }
