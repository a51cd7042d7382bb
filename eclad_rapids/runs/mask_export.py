"""Writing masks of concepts and things at their images' own size, as PNG files or COCO JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from eclad_rapids._files import replacing
from eclad_rapids._progress import track
from eclad_rapids._version import __version__
from eclad_rapids.errors import InputError, StoreError
from eclad_rapids.runs.regions import masks_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present
from eclad_rapids.runs.things import Thing, unpacked
from eclad_rapids.sources.tiles import image_names
from eclad_rapids.sources.windows import WHY_UNKNOWN, Window, labels_in_image

Region = int | Thing


def file_stems(names: Sequence[str]) -> dict[str, str]:
    """Return the stem of each image's result files.

    Images whose names differ only in their suffix keep the suffix.
    """
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    uses = Counter(stems.values())
    return {name: stem if uses[stem] == 1 else name for name, stem in stems.items()}


def png_paths(run: StoredRun, images: np.ndarray, folder: Path) -> dict[int, Path]:
    """Return where each image's mask goes. The folder mirrors that of the images."""
    names = run.store.read("image_name").tolist()
    stems = file_stems(names)
    paths = {image: Path(f"{stems[names[image]]}.png") for image in images.tolist()}
    if outside := [path for path in paths.values() if path.is_absolute() or ".." in path.parts]:
        raise StoreError(f"{run.path} is damaged: it names the image {outside[0]}. Extract again.")
    return {image: folder / path for image, path in paths.items()}


def require_known_windows(run: StoredRun, images: np.ndarray) -> None:
    if np.isnan(run.store.read("image_window")[images]).any():
        raise InputError(f"{WHY_UNKNOWN} `run.masks()` has them at the size of the model's input.")


def _masks_in(
    run: StoredRun, concepts: Sequence[Region], positions: np.ndarray
) -> Iterator[tuple[int, Region, np.ndarray]]:
    """Yield the image, the concept and its mask, wherever one is present. A thing comes alone."""
    if concepts and isinstance(thing := concepts[0], Thing):
        masks = unpacked(thing.outlines.at(positions))
        yield from zip(positions.tolist(), repeat(thing), masks)
        return
    numbers = [each for each in concepts if isinstance(each, int)]
    for image, regions in track(run.regions_of(positions), "Writing masks", len(positions)):
        found = np.intersect1d(regions, numbers).tolist() if regions.ndim == 2 else numbers
        for concept, mask in zip(found, masks_of(regions, found), strict=True):
            if is_present(mask.sum(), run.plan):
                yield image, concept, mask


def _own_size_masks(
    run: StoredRun, concepts: Sequence[Region], images: Iterable[int]
) -> Iterator[tuple[int, Region, np.ndarray]]:
    sizes, windows = run.store.read("image_size"), run.store.read("image_window")
    for image, concept, mask in _masks_in(run, concepts, np.array(sorted(images), int)):
        window, size = Window(*windows[image]), tuple(sizes[image])
        yield image, concept, labels_in_image(mask, window, size, False)


def _pngs(run: StoredRun, concept: Region, images: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """Yield some images with the file of a concept's mask in each, as 255 on 0."""
    title = PngInfo()
    title.add_itxt(
        "Title", concept.name if isinstance(concept, Thing) else run.review.title(concept)
    )
    for image, _, mask in _own_size_masks(run, [concept], images):
        Image.fromarray(mask.astype(np.uint8) * 255).save(file := BytesIO(), "PNG", pnginfo=title)
        yield image, file.getvalue()


def already_written(run: StoredRun, concept: Region, paths: Mapping[int, Path]) -> set[Path]:
    """Return the paths that hold just what `write_pngs` would write."""
    existing = [image for image, path in paths.items() if path.is_file()]
    files = _pngs(run, concept, existing) if existing else ()
    return {paths[image] for image, content in files if paths[image].read_bytes() == content}


def write_pngs(run: StoredRun, concept: Region, paths: Mapping[int, Path]) -> None:
    """Write a concept's mask for each image in `paths`."""
    for image, content in _pngs(run, concept, paths):
        with replacing(paths[image], flush=False) as partial:
            partial.write_bytes(content)


def write_coco(run: StoredRun, concepts: Sequence[Region], images: np.ndarray, path: Path) -> None:
    """Write one annotation for each image and concept. Ids count from 1, as COCO's tools expect."""
    names, sizes = run.store.read("image_name").tolist(), run.store.read("image_size").tolist()
    # All the tiles of an image are that one image here.
    names = image_names(names, run.plan.preprocessing)
    firsts = {name: position for position, name in reversed(list(enumerate(names)))}
    header = {
        "info": {"description": f"Concepts of {run.path.name}, by eclad-rapids {__version__}"},
        "categories": [_category(run, concept) for concept in concepts],
        "images": [
            {"id": i + 1, "file_name": names[i], "height": sizes[i][0], "width": sizes[i][1]}
            for i in dict.fromkeys(firsts[names[image]] for image in images.tolist())
        ],
    }
    found = (each for each in _own_size_masks(run, concepts, images.tolist()) if each[2].any())
    # The annotations of a large run would not fit into memory, so each is written as it comes.
    with path.open("w", encoding="ascii") as file:
        file.write(json.dumps(header).removesuffix("}") + ', "annotations": [')
        for number, (image, concept, mask) in enumerate(found, start=1):
            ids = {
                "id": number,
                "image_id": firsts[names[image]] + 1,
                "category_id": _category_id(concept),
            }
            file.write(("\n" if number == 1 else ",\n") + json.dumps(ids | _annotation(mask)))
        file.write("\n]}\n")


def _category_id(concept: Region) -> int:
    return 1 if isinstance(concept, Thing) else concept + 1


def _category(run: StoredRun, concept: Region) -> dict[str, Any]:
    """Describe a concept. Other tools go by its name, so a shared one gets the number too."""
    if isinstance(concept, Thing):
        return {"id": _category_id(concept), "name": concept.name, "concept": concept.id}
    name = run.review.name(concept)
    if not name or list(run.review.named.values()).count(name) > 1:
        name = run.review.label(concept)
    return {"id": _category_id(concept), "name": name, "concept": concept}


def _annotation(mask: np.ndarray) -> dict[str, Any]:
    """Describe a mask by the lengths of its runs, down each column and starting with background."""
    flat = mask.ravel(order="F")
    ends = np.flatnonzero(np.diff(flat, prepend=False, append=not flat[-1]))
    y, x = (np.flatnonzero(mask.any(axis=axis)).tolist() for axis in (1, 0))
    return {
        "segmentation": {"size": list(mask.shape), "counts": np.diff(ends, prepend=0).tolist()},
        "area": int(mask.sum()),
        "bbox": [x[0], y[0], x[-1] - x[0] + 1, y[-1] - y[0] + 1],
        "iscrowd": 0,
    }
