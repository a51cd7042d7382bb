"""Drawing a synthetic dataset with exact masks."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from eclad_rapids._files import make_folder, scratch_folder
from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.options.studies import SynthesizeOptions
from eclad_rapids.sources.decoding import digest
from eclad_rapids.sources.mask_legend import PRIMITIVES_FILE
from eclad_rapids.synthetic.scenes import SCENES, Glyph, Scene
from eclad_rapids.synthetic.textures import find_photographs, swatches_for

_DEFAULT_SIZE = 224
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf")

_STAGING = ".drawing"

Swatches = Mapping[str, Sequence[np.ndarray]]


@takes_options(SynthesizeOptions)
def synthesize(options: SynthesizeOptions) -> Path:
    """Draw one of the ECLAD paper's synthetic datasets, with exact masks.

    `out` gets `train/<class>/` with the images, `components/<class>/` with masks that give each
    thing in an image its number, and `primitives.json`, which names those things.

    Returns
    -------
    pathlib.Path
        The folder of class folders, to pass to `train` and `extract`.

    Examples
    --------
    >>> sorted(folder.name for folder in data.iterdir())
    ['A', 'B']
    """
    dataset, per_class, size, seed = options.dataset, options.per_class, options.size, options.seed
    scene = SCENES[dataset]
    out = Path(options.out)
    textures = options.textures
    important = {glyph.primitive for glyph in scene.classes.values()}
    photographs = {} if textures is None else find_photographs(Path(textures), scene.fills)
    manifest = {
        "dataset": dataset,
        "per_class": per_class,
        "size": size,
        "seed": seed,
        "photographs": {
            material: [f"{digest(path.read_bytes()):016x}" for path in paths]
            for material, paths in photographs.items()
        },
        "primitives": [
            {"number": number, "name": name, "important": number in important}
            for number, name in enumerate(scene.primitives, start=1)
        ],
    }
    text = json.dumps(manifest, indent=2) + "\n"
    if (out / PRIMITIVES_FILE).is_file() and (out / PRIMITIVES_FILE).read_bytes() == text.encode():
        log.info("%s already holds this dataset", out)
        return out / "train"
    if out.exists() and (
        not out.is_dir() or any(entry.name != _STAGING for entry in out.iterdir())
    ):
        raise InputError(f"{out} already holds something else. Choose a new or empty --out.")
    swatches = swatches_for(scene.fills, photographs, seed)
    make_folder(out)
    # Draw into a scratch folder, so that an interrupted command leaves no partial dataset.
    with scratch_folder(out / _STAGING) as staging:
        _write_images(staging, scene, swatches, per_class, size, seed)
        (staging / PRIMITIVES_FILE).write_bytes(text.encode())
        for part in ("train", "components", PRIMITIVES_FILE):
            (staging / part).rename(out / part)
    return out / "train"


def _write_images(
    root: Path, scene: Scene, swatches: Swatches, per_class: int, size: int, seed: int
) -> None:
    for index in track(range(per_class), "Drawing images", per_class):
        for name, glyph in scene.classes.items():
            # With one seed for all classes, they differ in nothing but the important glyph.
            rng = np.random.default_rng([seed, index])
            pictures = _draw(scene, glyph, swatches, size, index, rng)
            for part, values in zip(("train", "components"), pictures, strict=True):
                make_folder(root / part / name)
                path = root / part / name / f"{name}_{index:05d}.png"
                Image.fromarray(values).save(path, compress_level=1)


@cache
def glyph_mask(character: str, font_size: int) -> np.ndarray:
    """Return the character's pixels, without anti-aliasing, so that masks are exact."""
    font = ImageFont.truetype(_FONT, font_size)
    canvas = Image.new("L", (2 * font_size, 2 * font_size))
    ImageDraw.Draw(canvas).text((font_size, font_size), character, 255, font, anchor="mm")
    solid = canvas.point(lambda level: 255 if level >= 128 else 0)
    return np.asarray(solid.crop(solid.getbbox() or (0, 0, 0, 0))) > 0


def _shapes(glyph: Glyph, size: int) -> list[np.ndarray]:
    """Return a mask for each of the glyph's characters, scaled for an image of that size."""
    return [glyph_mask(c, round(glyph.font_size * size / _DEFAULT_SIZE)) for c in glyph.characters]


def _place(boxes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw random top left corners at which boxes of the given heights and widths do not touch."""
    while True:
        corners = rng.integers(1, size - boxes)
        apart = (corners[:, None] > (corners + boxes)[None]).any(axis=2)
        if (apart | apart.T | np.eye(len(boxes), dtype=bool)).all():
            return corners


def _draw(
    scene: Scene, main: Glyph, swatches: Swatches, size: int, index: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return one image with the class's `main` glyph, and the primitive's number at each pixel."""

    def crop(fill: str) -> np.ndarray:
        """Cut a random patch from a fill. Every fill uses up the same random numbers."""
        which, *corner = rng.random(3)
        source = swatches[fill][int(which * len(swatches[fill]))]
        top, left = (corner * (np.array(source.shape[:2]) - _DEFAULT_SIZE + 1)).astype(int)
        part = source[top : top + _DEFAULT_SIZE, left : left + _DEFAULT_SIZE]
        picture = Image.fromarray((part * 255).round().astype(np.uint8))
        return np.array(picture.resize((size, size), Image.Resampling.BILINEAR))

    # Each box fits any character that it may hold, so the layout is the same for every class.
    slots = [list(scene.classes.values()), *([glyph] for glyph in scene.distractors)]
    boxes = np.array(
        [np.max([s.shape for g in slot for s in _shapes(g, size)], axis=0) for slot in slots]
    )
    corners = _place(boxes, size, rng)
    image = crop(scene.background)
    labels = np.full((size, size), len(scene.primitives), np.uint8)
    for glyph, box, corner in zip((main, *scene.distractors), boxes, corners, strict=True):
        shapes = _shapes(glyph, size)
        shape = shapes[index % len(shapes)]
        top, left = corner + (box - shape.shape) // 2
        mask = np.zeros((size, size), bool)
        mask[top : top + shape.shape[0], left : left + shape.shape[1]] = shape
        image[mask] = crop(glyph.fill)[mask]
        labels[mask] = glyph.primitive
    return image, labels
