"""Where a repair writes, besides its `out`."""

from pathlib import Path


def check_store_of(weights: Path) -> Path:
    """Return where the fresh check of some new weights is kept."""
    return weights.with_name(f"{weights.stem}-check.zarr")


def page_of(weights: Path) -> Path:
    """Return the default path of the page with the proof."""
    return weights.with_name(f"{weights.stem}-repair.html")


def page_of_check(store: Path) -> Path:
    """Return where the page of the repair would be, of which a store is the fresh check."""
    return page_of(store.with_stem(store.stem.removesuffix("-check")))


def rare_groups_of(weights: Path) -> Path:
    """Return the path of the manifest with the images in which a cause points the wrong way."""
    return weights.with_name(f"{weights.stem}-rare-groups.csv")


def unproven_weights_of(out: Path) -> Path:
    """Return where new weights wait for their proof, and stay if they fail it."""
    return out.with_stem(f"{out.stem}-unproven")
