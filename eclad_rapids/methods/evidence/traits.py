"""What the rest of the package needs to know about the evidence method."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.traits import ConceptScores, Traits
from eclad_rapids.store.group import Store

MAX_REGIONS = 8  # of one class, in one image


def _read_scores(store: Store, class_names: Sequence[str], presence: np.ndarray) -> ConceptScores:
    classes, shares = store.read("concept_class"), store.read("importance")
    support = np.zeros(presence.shape)
    support[np.arange(len(classes)), classes] = shares
    columns = {"class": np.array(class_names, object)[classes], "share": shares}
    return ConceptScores(support, columns)


def _captured_bytes(plan: Plan) -> int:
    """Return an upper estimate of the bytes of one image's map, regions and descriptors."""
    return plan.n_pixels + plan.n_slots * MAX_REGIONS * plan.n_channels * 4


TRAITS = Traits(
    title="the evidence method",
    importance_note="It is the concept's share of the evidence for its own class.",
    read_scores=_read_scores,
    facts=lambda attributes: {"regions clustered by": attributes["clustering"]["sample_backend"]},
    options=("jpeg_decoder",),
    default_concepts=0,
    supports_bf16=True,
    takes_any_task=True,
    overlapping=False,
    present_from=0,
    has_evidence_maps=True,
    block_scale=3,  # It writes many small arrays, whose cost is by the block.
    captured=(
        "evidence",
        "evidence_peak",
        "evidence_class",
        "regions/map",
        "regions/share",
        "regions/descriptor",
        "regions/surprise",
        "regions/presence",
    ),
    captured_bytes=_captured_bytes,
    stages={
        **dict.fromkeys(("reference", "gather", "sample", "clusters"), ()),
        "assign": ("labels", "pixel_count", "regions/concept", "regions/area"),
    },
    files_per_class=1,
)
