"""What the values in the masks mean."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.options.shared import MaskOptions
from eclad_rapids.sources.mask_pixels import (
    WHITE,
    MaskCensus,
    brightness_of,
    is_colour,
    number_of,
    value_text,
)

PRIMITIVES_FILE = "primitives.json"
_MANY_LEVELS = 32  # Anti-aliased edges have more greys than most label maps have primitives.
_NOISE = 16  # levels, by which JPEG can miss black and white
_PASCAL_VOID = number_of("#e0e0c0")
_NEARLY_ALL = 0.9


class MaskLegend(NamedTuple):
    """Says what the values in the masks mean, and which primitives decide the class."""

    white: int | None  # the pixel value of white, or None if the masks are label maps
    names: dict[int, str]
    important: Collection[int]
    background: int | None = 0  # None if every pixel shows a thing
    void: Collection[int] = ()  # the values that are not scored
    is_by_position: bool = False  # whether the numbers are positions in a palette


def _read_primitives(path: Path) -> tuple[dict[int, str], set[int]]:
    """Return the primitives' names by number, and the numbers of the important ones."""
    try:
        primitives = json.loads(path.read_bytes())["primitives"]
        names = {int(entry["number"]): str(entry["name"]) for entry in primitives}
        if not all(isinstance(entry["important"], bool) for entry in primitives):
            raise ValueError('"important" must be true or false')
        return names, {int(entry["number"]) for entry in primitives if entry["important"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). It must list `primitives`, each with a "
            "`number`, a `name` and `important`."
        ) from error


def read_legend(
    folder: Path, options: MaskOptions, each: Iterable[MaskCensus], *, all_matter: bool = False
) -> MaskLegend:
    """Work out what the values in the masks mean.

    `each` is read only if no manifest describes the masks. With `all_matter`, every thing is
    important by default.
    """
    important, void = _numbers(options.important) or None, _numbers(options.void)
    is_synthetic = folder.name == "components" and (folder.parent / PRIMITIVES_FILE).is_file()
    if is_synthetic and options.mask_type != "binary":
        names, listed = _read_primitives(folder.parent / PRIMITIVES_FILE)
        require_primitives(important or (), names)
        return MaskLegend(None, names, important or listed, void=void or ())
    census = sum(each, MaskCensus())
    by_position = census.is_by_position
    counts = census.by_value(by_position=by_position)
    if set(counts.index) == {0}:
        raise InputError(f"Every mask in {folder} is empty. Check --masks.")
    mask_type: str = options.mask_type
    if mask_type == "auto":
        mask_type = "labels" if void else mask_type_of(counts, folder)
    if mask_type == "binary":
        return _binary_legend(folder, counts, important)._replace(is_by_position=by_position)
    levels = set(counts.index.tolist())
    log.info("Reading %s as label maps of %s", folder, _listed(levels))
    require_primitives(important or (), levels)
    if void is None:
        void = _void_among(counts) - (important or set())
    background = _background_among(folder, counts.drop(list(void), errors="ignore"), important)
    things = levels - void - {background}
    if not (important or all_matter) and len(things) > 1:
        raise InputError(
            f"The masks hold the primitives {_listed(levels)}. Say which of them decide the class, "
            f"for example --important {','.join(map(value_text, sorted(things)[:2]))}."
        )
    log.info(
        "They mark %s, and leave %s unscored. --important and --void change that.",
        _listed(important or things),
        _listed(void) or "nothing",
    )
    names = {level: value_text(level) for level in levels if is_colour(level)}
    names |= dict.fromkeys(void, "void") | (
        {} if background is None else {background: "background"}
    )
    return MaskLegend(None, names, important or things, background, void, by_position)


def _numbers(values: Collection[int | str] | str | None) -> set[int] | None:
    if values is None:
        return None
    listed = (
        values.split(",") if isinstance(values, str) else np.ravel(np.array(list(values), object))
    )
    return {number_of(value) for value in listed if value != ""}


def _listed(levels: Collection[int]) -> str:
    return some_of(map(value_text, sorted(levels)), 12)


def _binary_legend(folder: Path, counts: pd.DataFrame, important: set[int] | None) -> MaskLegend:
    log.info("Reading %s as black-and-white masks: white is primitive 1", folder)
    brightness = brightness_of(counts.index.to_numpy())
    white = int(brightness.max())
    if important == {white}:
        important = {1}
    require_primitives(important or (), [0, 1])
    halves = counts.groupby((brightness > white // 2).astype(int)).sum()
    _background_among(folder, halves, important)
    marked = 0 if important == {0} else 1
    names = {marked: "marked region", 1 - marked: "background"}
    return MaskLegend(white, names, important or {1}, 1 - marked)


def _edge_shares(counts: pd.DataFrame) -> pd.Series:
    return counts["at_edge"] / max(1, counts["at_edge"].sum())


def _void_among(counts: pd.DataFrame) -> set[int]:
    """Return the values that mean "do not score" in Pascal VOC, Cityscapes and their like."""
    levels = set(counts.index.tolist())
    # Among classes that are spread over the greys, as 0, 128 and 255 are, white is one of them.
    are_counted = any(0 < level < _MANY_LEVELS for level in levels)
    is_around = _edge_shares(counts).get(WHITE, 0) > 0.5  # Then it may be the background.
    return levels & ({_PASCAL_VOID, WHITE} if are_counted and not is_around else {_PASCAL_VOID})


def _background_among(folder: Path, counts: pd.DataFrame, important: set[int] | None) -> int | None:
    """Return the background's value: 0, or in masks without any the one that fills their edges."""
    shares = _edge_shares(counts).drop(list(important or ()), errors="ignore")
    if 0 not in shares:
        return int(shares.idxmax()) if shares.max() > 0.5 else None
    if shares.max() < _NEARLY_ALL or (around := int(shares.idxmax())) == 0:
        return 0
    if important is None:
        others = ",".join(value_text(level) for level in shares.index[:12] if level != around)
        raise InputError(
            f"In the masks in {folder}, {value_text(around)} fills the edges, so it may be the "
            f"background in place of 0. Name the values of the things, as in --important {others} "
            f"or --important {value_text(around)}. If 0 is not to be scored, add --void 0."
        )
    return around


def require_primitives(important: Collection[int], numbers: Collection[int]) -> None:
    """Refuse any important primitive that is not among the `numbers` in the masks."""
    if unknown := set(important) - set(numbers):
        raise InputError(
            f"No mask holds the primitive {_listed(unknown)}. They hold {_listed(numbers)}. "
            "Correct --important."
        )


def mask_type_of(counts: pd.DataFrame, folder: Path) -> str:
    """Tell label maps, whose values fill areas, from masks whose greys only soften an edge."""
    levels = counts.index.to_numpy()
    if set(levels.tolist()) <= {0, WHITE}:
        return "binary"
    has_white, are_few = levels.max() == WHITE, len(levels) <= _MANY_LEVELS
    noise = 1 if are_few else _NOISE
    between = counts[(levels >= noise) & ((levels <= WHITE - noise) | (levels > WHITE))]
    if (are_few and WHITE not in levels) or between["flat"].sum() > between["pixels"].sum() / 2:
        return "labels"
    if has_white and not are_few:
        return "binary"
    raise InputError(
        f"The masks in {folder} hold the values {_listed(levels.tolist())}, which could be "
        "primitive numbers or the shades of soft edges. Say which with --mask-type labels or "
        "binary. Label maps must be saved without loss, as PNG."
    )
