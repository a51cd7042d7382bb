"""Recognising the masks that a dataset ships beside or below its images."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eclad_rapids.errors import InputError
from eclad_rapids.sources.decoding import read_picture
from eclad_rapids.sources.file_names import without_suffix
from eclad_rapids.sources.splits import top_folder

_MASK_WORDS = (
    r"masks?|gt|ground[ _-]?truths?|seg|segs|segm|segmentations?|labels?|annotations?|annos?|ann"
    r"|trimaps?"
)
# The match includes the number in "x_mask_1", which counts masks, but not the one in "mask_1",
# which names the image.
_MASK_WORD = re.compile(
    rf"[ _.-](?:{_MASK_WORDS})[ _-]?\d\d?$|(?:^|[ _.-])(?:{_MASK_WORDS})(?:$|(?=[ _.-]))"
)
_MASK_WORD_ANYWHERE = re.compile(_MASK_WORDS)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Za-z])(?=[0-9])")
_IMAGE_WORD = re.compile(r"(?:^|[ _.-])(?:images?|imgs?)(?:$|(?=[ _.-]))")
_SAMPLES = 3  # how many files are opened of each group of similar names
_MIN_PIXEL_SHARE = 0.9  # of a mask's pixels that equal their neighbour, or are black or white


def _separate_words(name: str) -> str:
    """Drop a path's suffix, and set apart words that are run together, as in `x1Mask.png`."""
    return _WORD_BOUNDARY.sub("_", without_suffix(name)).lower()


def _stem(name: str) -> str:
    return _separate_words(name).rpartition("/")[2]


def _without_role_words(stem: str) -> str:
    """Reduce a stem to what an image and its mask have in common."""
    return _IMAGE_WORD.sub("", _MASK_WORD.sub("", stem)).strip(" _.-")


def pairing_key(name: str) -> tuple[str, ...]:
    """Return a key that a path such as `a/images/x.jpg` shares with `a/masks/x_mask.png`."""
    return tuple(filter(None, map(_without_role_words, _separate_words(name).split("/"))))


def is_named_as_mask(name: str) -> bool:
    if not _MASK_WORD_ANYWHERE.search(name.lower()):  # a quick test that rules out most names
        return False
    return _MASK_WORD.search(_separate_words(name).replace("/", " ")) is not None


def masks_among(root: Path, names: Sequence[str]) -> set[str]:
    """Find the files that are named as masks of the others, and that look like masks too."""
    return _named_masks(root, names) | _masks_by_suffix(root, names) | _masks_by_ending(root, names)


def possible_masks(names: Sequence[str]) -> list[str]:
    """List the files whose paths equal another's but for the suffix or a word such as "mask"."""
    stems = Counter(without_suffix(name) for name in names)
    named = set(filter(is_named_as_mask, names))
    keys = {pairing_key(name) for name in names if name not in named} if named else set()
    return [
        name
        for name in names
        if stems[without_suffix(name)] > 1 or (name in named and pairing_key(name) in keys)
    ]


def _named_masks(root: Path, names: Sequence[str]) -> set[str]:
    """Find the masks that have a word such as "mask" in their path."""
    named = {name for name in names if is_named_as_mask(name)}
    if not named:
        return set()
    images = {_without_role_words(_stem(name)): name for name in names if name not in named}
    folders_with_images = set(map(top_folder, set(names) - named))
    groups = defaultdict(list)
    for name in sorted(named):
        if top_folder(name) in folders_with_images or _without_role_words(_stem(name)) in images:
            groups[top_folder(name), Path(name).suffix].append(name)
    found: set[str] = set()
    for (top, _), group in groups.items():
        # A class may be called "mask" too. Then the other classes' files look as its own do.
        twins = [
            images[bare] for name in group if (bare := _without_role_words(_stem(name))) in images
        ]
        may_be_class = top not in folders_with_images and _look_like_masks(root, twins)
        if not may_be_class and _look_like_masks(root, group):
            found.update(group)
    return found


def _masks_by_suffix(root: Path, names: Sequence[str]) -> set[str]:
    """Find the masks whose names differ from an image's in the suffix alone."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[without_suffix(name)].append(name)
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stem, twins in by_stem.items():
        if len(twins) > 1:
            for name in twins:
                groups[top_folder(stem)][Path(name).suffix].append(name)
    found: set[str] = set()
    for by_suffix in groups.values():
        flat = [group for group in by_suffix.values() if _look_like_masks(root, group)]
        if len(flat) == len(by_suffix):  # Drawings are flat too, but seldom in black and white.
            flat = [group for group in flat if _are_two_toned(root, group)]
        if len(flat) < len(by_suffix):
            found.update(*flat)
    return found


def _masks_by_ending(root: Path, names: Sequence[str]) -> set[str]:
    """Find black-and-white files that add any word to an image's name, as `x_lesion.png` does."""
    by_stem = {name.rpartition(".")[0]: name for name in names}
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for stem, name in by_stem.items():
        cut = max(map(stem.rfind, "_.- "))
        if stem[cut + 1 :].isalpha() and stem[:cut] in by_stem:
            groups[top_folder(name), stem[cut:]][name] = by_stem[stem[:cut]]
    found: set[str] = set()
    for image_of in groups.values():
        masks, images = list(image_of), list(image_of.values())
        if _are_two_toned(root, masks) and not _are_two_toned(root, images):
            found.update(masks)
    return found


def _samples(root: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Read a few of the files as (y, x, channel). An unreadable one is for the run to report."""
    found = []
    for name in names[:: max(1, len(names) // _SAMPLES)][:_SAMPLES]:
        try:
            found.append(np.atleast_3d(np.asarray(read_picture(root / name))))
        except InputError:
            continue
    return found


def _look_like_masks(root: Path, names: Sequence[str]) -> bool:
    """Say whether the files are flat nearly everywhere, or black and white with soft edges."""
    samples = _samples(root, names)
    return bool(samples) and all(
        (values[:, 1:] == values[:, :-1]).all(axis=2).mean() >= _MIN_PIXEL_SHARE
        or _is_two_toned(values)
        for values in samples
    )


def _are_two_toned(root: Path, names: Sequence[str]) -> bool:
    samples = _samples(root, names)
    return bool(samples) and all(map(_is_two_toned, samples))


def _is_two_toned(values: np.ndarray) -> bool:
    """Say whether nearly all pixels of a (y, x, channel) image are close to black or white."""
    is_black, is_white = (values < 16).all(axis=2), (values > 239).all(axis=2)
    return bool(
        values.dtype in (np.uint8, bool) and (is_black | is_white).mean() >= _MIN_PIXEL_SHARE
    )
