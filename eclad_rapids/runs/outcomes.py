"""What the experiments found for each concept, read from the store."""

import pandas as pd

from eclad_rapids.store.group import CONCEPT_TESTS, Store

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


def tested_in(store: Store) -> str | None:
    """Return the section with the concepts' experiments: the audit, or else those of `extract`."""
    sections = ("audit", CONCEPT_TESTS)
    return next(
        (s for s in sections if (store.attributes.get(s) or {}).get("has_experiments")), None
    )


def read_outcomes(store: Store) -> pd.DataFrame | None:
    """Return the `COLUMNS` for each concept, or None if no experiment has been run."""
    if (section := tested_in(store)) is None:
        return None
    columns = {name: store.read(f"{section}/{name}").tolist() for name in COLUMNS}
    return pd.DataFrame(columns).rename_axis("concept")
