"""What an audit's experiments found for each concept, read from the store."""

import pandas as pd

from eclad_rapids.store.group import Store

CONFIRMED, INCONCLUSIVE, UNTESTED, WITHOUT_EFFECT = OUTCOMES = (
    "confirmed",
    "inconclusive",
    "untested",
    "without effect",
)
"""The outcomes, in the order in which a report lists them."""

EXPERIMENTS = ("paste", "take_out")
MEASURES = ("effect", "low", "high", "flips", "sham_flips")
COLUMNS = (
    "outcome",
    "tested_class",
    "pairs",
    "effect",
    *(f"{experiment}_{measure}" for experiment in EXPERIMENTS for measure in MEASURES),
    "reason",
)


def read_outcomes(store: Store) -> pd.DataFrame | None:
    """Return the `COLUMNS` for each concept, or None unless an audit has run experiments."""
    if not (store.attributes.get("audit") or {}).get("has_experiments"):
        return None
    columns = {name: store.read(f"audit/{name}").tolist() for name in COLUMNS}
    return pd.DataFrame(columns).rename_axis("concept")
