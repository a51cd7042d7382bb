"""What the rest of the package needs to know about ConceptSHAP."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eclad_rapids.pipeline.traits import ConceptScores, Traits
from eclad_rapids.store.group import Store


def _read_scores(store: Store, _class_names: Sequence[str], presence: np.ndarray) -> ConceptScores:
    return ConceptScores(np.zeros(presence.shape), {"shapley_value": store.read("importance")})


def _facts(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: round(value, 3) for name, value in attributes["conceptshap"].items()}


TRAITS = Traits(
    title="ConceptSHAP",
    importance_note=(
        "ConceptSHAP measures a concept's share in the accuracy, and does not say which class it "
        "speaks for."
    ),
    read_scores=_read_scores,
    facts=_facts,
    options=("retrain",),
    measures_accuracy=True,
    stages={"fit": (), "subsets": (), "locate": ("masks", "pixel_count")},
)
