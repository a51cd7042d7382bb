"""What the rest of the package needs to know about ACE."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.pipeline.traits import ConceptScores, Traits
from eclad_rapids.store.group import Store


def _read_scores(store: Store, class_names: Sequence[str], presence: np.ndarray) -> ConceptScores:
    classes = store.read("ace/concept_class")
    support = np.zeros(presence.shape)
    support[np.arange(len(classes)), classes] = store.read("relative_importance")
    columns = {
        "class": np.array(class_names, object)[classes],
        "tcav": store.read("ace/tcav"),
        "p_value": store.read("ace/p_value"),
    }
    return ConceptScores(support, columns)


TRAITS = Traits(
    title="ACE",
    importance_note=(
        "ACE counts how often a concept raises its own class's score, and not by how much, so "
        "many concepts tie."
    ),
    read_scores=_read_scores,
    facts=lambda attributes: attributes["ace"],
    options=("target",),
    default_concepts=25,
    concepts_per_class=True,
    stages={"patches": (), "tcav": (), "locate": ("masks", "pixel_count")},
    files_per_class=21,
)
