"""Where a run's concepts are: one label per pixel, or one mask per concept if they can overlap."""

from eclad_rapids.backend.arrays import Array
from eclad_rapids.lads.assignment import concept_masks
from eclad_rapids.store.group import Store


def region_array(store: Store) -> str:
    return "labels" if store.attributes["method"] == "eclad" else "masks"


def as_masks(regions: Array, n_concepts: int) -> Array:
    """Boolean (image, concept, y, x), from rows of either array."""
    return concept_masks(regions, n_concepts) if regions.ndim == 3 else regions != 0
