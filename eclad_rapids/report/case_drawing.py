"""Turning a case into the page's data, within a number of bytes: picture, outlines and evidence."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from contourpy import contour_generator
from matplotlib import colormaps
from PIL import Image

from eclad_rapids._formatting import counted
from eclad_rapids.report.case_pictures import CasePicture
from eclad_rapids.report.pictures import data_uri, fine_uri, jpeg_uri
from eclad_rapids.runs.regions import masks_of
from eclad_rapids.tasks.box_scores import CORNERS

_SMALL_QUALITY = 75
_SMALLEST_SIDE, _MAX_BOXES = 32, 40
_OUTLINE_SHARE = 0.4  # of a case's bytes
_LARGE_FROM = 0.05  # the area from which an outline shows which of its sides is the inside
_EVIDENCE_SIDE, _EVIDENCE_LEVELS = 128, 32


def draw_case(
    case: CasePicture,
    regions: np.ndarray,
    concepts: Sequence[int],
    evidence: np.ndarray | None,
    room: int,
) -> dict[str, Any]:
    """Return what the page needs to draw a case. If room is short, later outlines are left out."""
    outlines: list[dict[str, Any]] = []
    used = 0
    for concept in concepts:
        (mask,) = masks_of(regions, [concept])
        outline = {"concept": concept, "path": outline_path(mask)}
        outline["isLarge"] = bool(mask.mean() >= _LARGE_FROM)
        if not outlines or used + len(str(outline)) <= _OUTLINE_SHARE * room:
            outlines.append(outline)
            used += len(str(outline))
    heat = None if evidence is None else _evidence_uri(evidence, room)
    place = case.place and _fitted_uri(case.place, room // 4)[0]
    source, size = _fitted_uri(case.picture, room - used - len(heat or "") - len(place or ""))
    return {
        **({"place": place} if place else {}),
        "src": source,
        "size": size,
        "window": [round(edge, 4) for edge in case.window],
        "isPreview": case.is_preview,
        "outlines": outlines,
        "evidence": heat,
    }


def outline_path(mask: np.ndarray) -> str:
    """Return a mask's outlines as an SVG path, in which one pixel is two units wide."""
    path = ""
    lines: Any = contour_generator(z=np.pad(mask, 1).astype(float)).lines(0.5)
    for line in lines:
        points = (2 * line - 1).round().astype(int)
        steps = np.diff(points, axis=0)
        is_corner = np.r_[True, (steps[1:] != steps[:-1]).any(axis=1)]
        corners = points[:-1][is_corner]
        moves = " ".join(map(str, np.diff(corners, axis=0).ravel().tolist()))
        path += f"M{corners[0, 0]} {corners[0, 1]}l{moves.replace(' -', '-')}z"
    return path


def found_path(found: np.ndarray, room: int) -> str:
    """Outline each class in a map of what the model finds, unless that takes too much room."""
    path = "".join(outline_path(found == k) for k in np.unique(found[found >= 0]))
    return path if len(path) <= _OUTLINE_SHARE * room / 2 else ""


def error_paths(errors: pd.DataFrame, image: int, size: tuple[int, int]) -> dict[str, str]:
    """Return the boxes of an image's `misses` and `alarms`, as SVG paths, and their counts."""
    own = errors[errors["image"] == image]
    n_missed, n_alarms = int(own["is_miss"].sum()), int((own["is_miss"] == 0).sum())
    counts = [f"{n_missed} missed"] * bool(n_missed) + [counted(n_alarms, "false alarm")] * bool(
        n_alarms
    )
    own, paths = own[:_MAX_BOXES], {"errorCounts": ", ".join(counts)}
    for name, is_miss in (("misses", True), ("alarms", False)):
        corners = own[CORNERS][own["is_miss"] == is_miss].to_numpy() * np.tile(size[::-1], 2)
        boxes = (2 * corners).round().astype(int).tolist()
        paths[name] = "".join(f"M{a} {b}H{c}V{d}H{a}z" for a, b, c, d in boxes)
    return paths


def _fitted_uri(picture: Image.Image, room: int) -> tuple[str, tuple[int, int]]:
    """Encode a picture, shrunk if need be. Return it with its width and height."""
    source, small = fine_uri(picture), picture
    if len(source) > room:
        source = jpeg_uri(picture, _SMALL_QUALITY)
    while len(source) > room and max(small.size) > _SMALLEST_SIDE:
        side = max(small.size) * 0.95 * math.sqrt(max(0, room) / len(source))
        small = picture.copy()
        small.thumbnail((max(side, _SMALLEST_SIDE),) * 2, Image.Resampling.LANCZOS)
        source = jpeg_uri(small, _SMALL_QUALITY)
    return source, small.size


def _evidence_uri(evidence: np.ndarray, room: int) -> str:
    """Draw a uint8 evidence map as a PNG: clear where there is none, and magenta at the peak."""
    small = Image.fromarray(evidence)
    side = min(_EVIDENCE_SIDE, math.sqrt(room) / 2)
    small.thumbnail((side, side), Image.Resampling.BOX)
    picture = Image.fromarray(np.asarray(small) // (256 // _EVIDENCE_LEVELS))
    amounts = np.linspace(0, 1, _EVIDENCE_LEVELS)
    colours = colormaps["cool"](amounts, bytes=True)  # Few scenes are cyan or magenta.
    colours[:, 3] = 200 * np.minimum(1, 1.6 * amounts)
    picture.putpalette(colours.tobytes(), "RGBA")
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return data_uri(buffer.getvalue(), "image/png")
