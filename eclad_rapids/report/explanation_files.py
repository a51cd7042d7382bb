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
            labels = Image.fromarray(explanation.labels)
            if labels.mode == "L":
                labels.putpalette(colours.tobytes())  # The values stay the concepts' numbers.
            coloured = Image.fromarray(
                pictures.overlay(pixels, explanation.masks, colours, run._summary.ranking)
            )
            entry = {"image": name, "predicted": explanation.predicted}
            for kind, picture in (("labels", labels), ("overlays", coloured)):
                target = _picture_path(out, kind, name)
                make_folder(target.parent)
                picture.save(target, compress_level=1, bits=8)
                entry[kind] = str(target)
            table.write(to_csv(_rows(explanation), header=not index))
            index.append(entry)
    _write_legend(run, colours, out / _LEGEND)
    return index


def _rows(explanation: Explanation) -> pd.DataFrame:
    present = explanation.importance[explanation.area > 0]
    rows = present.stack().rename("local_importance").reset_index()
    rows.insert(1, "area", explanation.area[rows["concept"]].to_numpy())
    rows.insert(0, "predicted", explanation.predicted)
    rows.insert(0, "image", explanation.name)
    return rows


def _write_legend(run: Run, colours: np.ndarray, path: Path) -> None:
    summary = run._summary
    shown = summary.ranking[:_MAX_LEGEND_ROWS]
    figure = Figure(figsize=(0.1, 0.1))
    legend = figure.legend(
        [Patch(color=colours[concept] / 255) for concept in shown],
        [
            f"Concept {concept} ({summary.importance[concept]:+.2f}): "
            + wording.headline(summary, concept, run.class_names)
            for concept in shown
        ],
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=120, bbox_inches="tight")
