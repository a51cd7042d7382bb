"""What the rest of the package needs to know about ECLAD."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eclad_rapids.pipeline.traits import ConceptScores, Traits
from eclad_rapids.store.group import Store


def _read_scores(store: Store, _class_names: Sequence[str], presence: np.ndarray) -> ConceptScores:
    own, contrastive = store.read("mean_sensitivity"), store.read("contrastive_sensitivity")
    # Support does not use CS, which is just as large for a class that lacks the concept.
    support = presence * (own - store.read("mean_rival_sensitivity"))
    return ConceptScores(support, {"sensitivity": own, "contrastive_sensitivity": contrastive})


def _facts(attributes: Mapping[str, Any]) -> dict[str, Any]:
    backend = attributes["clustering"]["sample_backend"]
    return {"scoring": attributes["scoring"], "sample clustered by": backend}


TRAITS = Traits(
    title="ECLAD",
    importance_note=(
        "Its sign does not say which class the concept speaks for; the last column does."
    ),
    read_scores=_read_scores,
    facts=_facts,
    options=(
        "target",
        "upsample",
        "align_corners",
        "standardize",
        "focus",
        "clusterer",
        "max_passes",
        "descriptors",
        "scoring",
        "jpeg_decoder",
    ),
    unused_with={"focus": ("align_corners", "clusterer", "max_passes")},
    supports_bf16=True,
    takes_any_task=True,
    overlapping=False,
    uses_lads=True,
    has_sensitivities=True,
    marks_novelty=True,
    stages={
        "fit": (),
        "minibatch": (),
        "pass": (),
        "radii": (),
        "score": ("labels", "pixel_count", "sensitivity_sum"),
    },
)
