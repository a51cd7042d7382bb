"""Testing every concept on the model: paste it in and take it out, each against a sham."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from eclad_rapids._progress import track
from eclad_rapids.audits import effects, exchange
from eclad_rapids.audits.pairs import Thumbnails, choose_partners, thumbnails
from eclad_rapids.execution.pools import Session
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.outcomes import COLUMNS, CONFIRMED, INCONCLUSIVE
from eclad_rapids.runs.stored_run import StoredRun

Arrays = dict[str, tuple[np.ndarray, tuple[str, ...]]]
"""Arrays to store, each with the names of its dimensions."""

_MAX_PICTURED = 20  # concepts
_NO_PAIRS = (
    "No pair could be formed. That takes an image in which the model gives the concept's class, "
    "and two to which it gives one other class."
)
_EVERYWHERE = (
    "Exchanging it has an effect, but it is as common in other classes. The effect may come from "
    "whatever else lies in its place."
)


def run_experiments(
    session: Session,
    run: StoredRun,
    images: ImageSource,
    positions: np.ndarray,
    carriers: pd.DataFrame,
    units: np.ndarray,
) -> Arrays:
    """Test the concepts, and return their outcomes and pictures.

    The session's `images` are those at `positions` in the run. `carriers` is from
    `choose_carriers`, and `units` gives the same number to images that are not independent.
    """
    plan = run.plan
    blocks = plan.blocks_holding(positions)
    predicted = run.store.read("predicted_class")
    carriers = carriers.assign(
        position=carriers["carrier"],
        carrier=np.searchsorted(positions, carriers["carrier"]),
        output=predicted[carriers["carrier"]],
        unit=units[carriers["carrier"]],
    )
    parts = track(session.map(thumbnails, blocks, carriers), "Pairing images", len(blocks))
    small = Thumbnails.joined(list(parts))
    pairs = choose_partners(carriers, small, predicted[positions])
    if blocks := plan.blocks_holding(pairs["position"].to_numpy()):
        parts = session.map(exchange.run_pairs, blocks, pairs, small.evidence)
        pairs = pd.concat(track(parts, "Testing the concepts", len(blocks)))
    by_concept = dict(iter(pairs.groupby("concept")))
    table = _outcomes(run, by_concept)
    arrays: Arrays = {name: (_storable(table[name]), ("concept",)) for name in COLUMNS}
    order = replace(run.summary, experiments=table).report_order.tolist()
    shown = [concept for concept in order if concept in by_concept][:_MAX_PICTURED]
    typical = [_typical_pair(by_concept[concept]) for concept in shown]
    return arrays | (_pictures(run, images, positions, typical, small) if typical else {})


def _outcomes(run: StoredRun, by_concept: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """Return the table that `read_outcomes` reads back."""
    rows: list[dict[str, Any]] = []
    telling = run.summary.telling_concepts
    for concept in range(run.n_concepts):
        tested_class = run.summary.class_to_test(concept)
        row = {"outcome": INCONCLUSIVE, "pairs": 0, "reason": _NO_PAIRS}
        if concept in by_concept:
            row = effects.judge(by_concept[concept])
        if row["outcome"] == CONFIRMED and not telling[concept, tested_class]:
            row |= {"outcome": INCONCLUSIVE, "reason": _EVERYWHERE}
        rows.append(row | {"tested_class": tested_class})
    return pd.DataFrame(rows, columns=COLUMNS)


def _storable(column: pd.Series) -> np.ndarray:
    is_numeric = pd.api.types.is_numeric_dtype(column)
    return column.to_numpy() if is_numeric else np.array(column.tolist(), np.dtypes.StringDType())


def _typical_pair(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the row whose effects are the median ones."""
    total = effects.changes(pairs, "paste")[0] + effects.changes(pairs, "take_out")[0]
    return pairs.iloc[[np.argsort(total.to_numpy(), kind="stable")[len(pairs) // 2]]]


def _pictures(
    run: StoredRun,
    images: ImageSource,
    positions: np.ndarray,
    rows: Sequence[pd.DataFrame],
    small: Thumbnails,
) -> Arrays:
    """Draw the variants of some pairs again, from previews in the images' true colours."""
    pairs = pd.concat(rows)
    trios = pairs[["carrier", "partner", "donor"]].to_numpy()
    pixels = np.array([[preview(images, index) for index in trio] for trio in trios.tolist()])
    full_size = []
    for pair in pairs.itertuples():
        (regions,) = run.regions(slice(pair.position, pair.position + 1))
        full_size.append(exchange.pair_masks(run, pair, regions, small.evidence[pair.partner]))
    masks = resize_labels(np.stack(full_size), pixels.shape[2:4])
    arrays = (pixels, masks, pairs["is_contested"].to_numpy())
    drawn = exchange.variants(*map(torch.tensor, arrays)).round().byte()
    odds = pairs[[f"{name}_odds" for name in exchange.VARIANTS]].to_numpy()
    return {
        "pair_concept": (pairs["concept"].to_numpy(), ("pair",)),
        "pair_images": (positions[trios], ("pair", "role")),
        "pair_mask": (masks[:, 0].astype(np.uint8), ("pair", "y", "x")),
        "pair_pixels": (drawn.numpy(), ("pair", "variant", "y", "x", "colour")),
        "pair_odds": (odds, ("pair", "variant")),
    }
