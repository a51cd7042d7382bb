"""Materials that fill the synthetic sets' shapes, as (y, x, 3) swatches from 0 to 1."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.sources.decoding import decode, flatten, for_display, reading
from eclad_rapids.sources.folders import list_images
from eclad_rapids.sources.preprocessing import Preprocessing

SIDE = 448  # twice the default image size, so that crops differ

COLOURS = {
    "green": (0.10, 0.62, 0.16),
    "blue": (0.10, 0.22, 0.85),
    "red": (0.82, 0.10, 0.10),
    "purple": (0.55, 0.15, 0.65),
    "black": (0.07, 0.07, 0.07),
    "cyan": (0.15, 0.75, 0.85),
    "grey": (0.50, 0.50, 0.50),
}

Rng = np.random.Generator


def _noise(rng: Rng, grain: float | tuple[float, float]) -> np.ndarray:
    """Return smooth noise of unit variance whose features are about `grain` pixels wide."""
    field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), grain, mode="wrap")
    return (field - field.mean()) / field.std()


def _cells(rng: Rng, spacing: float, wobble: float) -> tuple[np.ndarray, np.ndarray]:
    """Scatter random points, about `spacing` pixels apart, to divide the swatch into cells.

    Return each pixel's distances to the two nearest points, and the number of the nearest.
    """
    points = rng.uniform(0, SIDE, (int((SIDE / spacing) ** 2), 2))
    warp = wobble * np.stack([_noise(rng, 2), _noise(rng, 2)], axis=-1)
    distances, nearest = KDTree(points).query(np.indices((SIDE, SIDE)).transpose(1, 2, 0) + warp, 2)
    return distances, nearest[..., 0]


def _shading(height: np.ndarray) -> np.ndarray:
    """Return the shading of a relief: its slope towards a lamp at the top left."""
    slope = np.add(*np.gradient(height))
    return slope / slope.std()


def _tinted(colour: tuple[float, float, float], brightness: np.ndarray) -> np.ndarray:
    return brightness[..., None] * colour


def _orange_peel(rng: Rng) -> np.ndarray:
    distances, _ = _cells(rng, 6, 0.4)
    light = _shading(0.6 * _noise(rng, 2.5) - np.exp(-(distances[..., 0] ** 2) / 4))
    skin = _tinted((0.90, 0.53, 0.11), 0.95 + 0.05 * light + 0.03 * _noise(rng, 35))
    return skin + 0.3 * (light - 1.4).clip(0, 1.5)[..., None]


def _cork(rng: Rng) -> np.ndarray:
    distances, granule = _cells(rng, 7, 1.3)
    tone = rng.normal(0.92, 0.13, granule.max() + 1)[granule]
    cracks = np.exp(-(distances[..., 1] - distances[..., 0]) / 0.7) * (_noise(rng, 3) > -0.1)
    return _tinted((0.66, 0.50, 0.35), tone * (1 - 0.6 * cracks) + 0.05 * _noise(rng, 0.6))


def _cotton(rng: Rng) -> np.ndarray:
    y, x = np.indices((SIDE, SIDE)) + 0.3 * np.stack([_noise(rng, 6), _noise(rng, 6)])
    weave = np.sin(y * np.pi / 2.3) * np.sin(x * np.pi / 2.3)
    threads = _noise(rng, (0.6, 9)) + _noise(rng, (9, 0.6))
    return _tinted((0.45, 0.62, 0.45), 0.95 + 0.17 * weave + 0.045 * threads)


def _aluminium_foil(rng: Rng) -> np.ndarray:
    shine = 0.03 * _noise(rng, 0.8)
    for spacing, strength in ((26, 0.13), (10, 0.13), (5, 0.06)):
        _, facet = _cells(rng, spacing, 0.5)
        shine += rng.normal(0, strength, facet.max() + 1)[facet]
    return _tinted((0.97, 0.98, 1.0), 0.70 + shine)


def _sponge(rng: Rng) -> np.ndarray:
    pores = (0.7 * _noise(rng, 1.2) + 0.7 * _noise(rng, 2.6) - 0.35).clip(0, 1.6)
    brightness = 1 - 0.27 * pores + 0.04 * _shading(-pores) + 0.03 * _noise(rng, 0.5)
    return _tinted((0.93, 0.80, 0.30), brightness)


MATERIALS: dict[str, Callable[[Rng], np.ndarray]] = {
    "aluminium_foil": _aluminium_foil,
    "cork": _cork,
    "cotton": _cotton,
    "orange_peel": _orange_peel,
    "sponge": _sponge,
}


def _swatch(fill: str, seed: int) -> np.ndarray:
    if fill in COLOURS:
        return np.broadcast_to(COLOURS[fill], (SIDE, SIDE, 3))
    return MATERIALS[fill](np.random.default_rng([seed, *fill.encode()])).clip(0, 1)


def find_photographs(root: Path, fills: Collection[str]) -> dict[str, list[Path]]:
    """List the photographs in `root/<material>/`, for each material in `fills` that has some."""
    if not any((root / material).is_dir() for material in MATERIALS):
        raise InputError(
            f"--textures needs a folder with subfolders named after materials "
            f"({', '.join(MATERIALS)}), and {root} has none of them."
        )
    found = {}
    for material in sorted(set(fills) & set(MATERIALS)):
        folder = root / material
        names = list_images(folder) if folder.is_dir() else []
        if names:
            found[material] = [folder / name for name in names]
        else:
            log.warning("There are no photographs in %s, so that material is generated.", folder)
    return found


def _photograph(path: Path) -> np.ndarray:
    """Read a photograph's top left corner as a swatch, mirrored at the edges if too small."""
    with reading(path):
        pixels = for_display(flatten(decode(path.read_bytes())), Preprocessing())[:SIDE, :SIDE]
    missing = [(0, SIDE - length) for length in pixels.shape[:2]]
    return np.pad(pixels, [*missing, (0, 0)], mode="symmetric") / np.float32(255)


def swatches_for(
    fills: Collection[str], photographs: Mapping[str, list[Path]], seed: int
) -> dict[str, list[np.ndarray]]:
    """Return the swatches of each fill: its photographs, or else one that is generated."""
    return {
        fill: [_photograph(path) for path in photographs.get(fill, [])] or [_swatch(fill, seed)]
        for fill in fills
    }
