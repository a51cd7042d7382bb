"""What the rest of the package needs to know about the toy method."""

import numpy as np

from eclad_rapids.pipeline.traits import ConceptScores, Traits

TRAITS = Traits(
    title="Channels",
    importance_note="It is how much a concept's area varies from image to image.",
    read_scores=lambda _store, _class_names, presence: ConceptScores(np.zeros(presence.shape), {}),
    options=("cutoff",),
    stages={"locate": ("masks", "pixel_count")},
)
