"""The files that `eclad explain` writes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from eclad_rapids._files import make_folder, replacing, to_csv
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.decoding import for_display, open_picture
from eclad_rapids.methods.explanation import Explanation
from eclad_rapids.methods.run import Run
from eclad_rapids.report import pictures, wording

_TABLE, _LEGEND = "importance.csv", "legend.png"
_MAX_LEGEND_ROWS = 50


def _picture_path(out: Path, kind: str, name: str) -> Path:
    return (out / kind / name).with_suffix(".png")


def _mask_folder(out: Path, name: str) -> Path:
    return (out / "masks" / name).with_suffix("")


def check_folder(out: Path, files: Sequence[tuple[str, Path]], *, overwrite: bool) -> None:
    """Refuse, before any work, to write one result over another or over a file of the user's."""
    targets = [
        _picture_path(out, kind, name) for name, _ in files for kind in ("labels", "overlays")
    ]
    if clashes := [path for path, count in Counter(targets).items() if count > 1]:
        raise InputError(
            f"Several images would be written to {some_of(clashes, 2)}. "
            "Give each image once, and explain files that differ only in their suffix separately."
        )
    targets += [_mask_folder(out, name) for name, _ in files]
    sources = {path.resolve() for _, path in files}
    existing = [path for path in (out / _TABLE, out / _LEGEND, *targets) if path.exists()]
    if any(path.resolve() in sources for path in existing):
        raise InputError(f"{out} holds the images to explain. Choose an --out outside them.")
    if existing and not overwrite:
        raise InputError(
            f"{some_of(existing, 2)} would be replaced. Choose another --out, or add --overwrite."
        )


def write_explanations(
    run: Run, explanations: Iterable[Explanation], files: Sequence[tuple[str, Path]], out: Path
) -> list[dict[str, Any]]:
    """Write each result as it comes, so that memory stays flat. Gives an index of the files."""
    colours = pictures.concept_colours(run._summary.ranking)
    index: list[dict[str, Any]] = []
    with replacing(out / _TABLE) as partial, partial.open("w", encoding="utf-8") as table:
        for explanation, (name, path) in zip(explanations, files, strict=True):
            pixels = for_display(open_picture(path), run._plan.preprocessing)
            entry: dict[str, Any] = {"image": name, "predicted": explanation.predicted}
            entry["novel_area"] = explanation.novel_area
            for kind, picture in _pictures(explanation, pixels, colours).items():
                entry[kind] = _save(picture, _picture_path(out, kind, name))
            if explanation.importance is None:
                entry["masks"] = _save_masks(explanation, _mask_folder(out, name))
            table.write(to_csv(_rows(explanation), header=not index))
            index.append(entry)
    _write_legend(run, colours, out / _LEGEND)
    return index


def _pictures(
    explanation: Explanation, pixels: np.ndarray, colours: np.ndarray
) -> dict[str, Image.Image]:
    labels = explanation.labels
    numbers, overlay = Image.fromarray(labels), pictures.overlay(pixels, labels, colours)
    if numbers.mode == "L":
        # A palette makes the map visible, and its values stay the concepts' numbers.
        numbers.putpalette(colours.tobytes().ljust(3 * 256, b"\0"))
    return {
        "labels": numbers,
        "overlays": Image.fromarray(pictures.hatched(overlay, explanation.novel)),
    }


def _save(picture: Image.Image, path: Path) -> str:
    make_folder(path.parent)
    picture.save(path, compress_level=1)
    return str(path)


def _save_masks(explanation: Explanation, folder: Path) -> str:
    """A label map cannot show concepts that overlap, so each gets a file."""
    for concept, mask in enumerate(explanation.masks):
        _save(Image.fromarray(mask), folder / f"{concept}.png")
    return str(folder)


def _rows(explanation: Explanation) -> pd.DataFrame:
    rows = explanation.area[explanation.area > 0].reset_index()
    if explanation.importance is not None:
        rows = rows.merge(explanation.importance.stack().rename("local_importance").reset_index())
    if rows.empty:  # All of it is novel.
        rows = rows.reindex([0])
    rows["novel_area"] = explanation.novel_area
    rows.insert(0, "predicted", explanation.predicted)
    rows.insert(0, "image", explanation.name)
    return rows


def _write_legend(run: Run, colours: np.ndarray, path: Path) -> None:
    summary = run._summary
    shown = summary.ranking[:_MAX_LEGEND_ROWS]
    figure = Figure(figsize=(0.1, 0.1))
    handles = [Patch(color=colours[concept] / 255) for concept in shown]
    titles = [
        f"Concept {concept} ({summary.importance[concept]:+.2f}): "
        + wording.headline(summary, concept, run.class_names)
        for concept in shown
    ]
    if summary.method == "eclad":
        handles.append(Patch(facecolor="white", edgecolor="magenta", hatch="////"))
        titles.append("Novel: unlike anything in the run's images")
    legend = figure.legend(handles, titles, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=120, bbox_inches="tight")
