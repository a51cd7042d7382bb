"""Charts, drawn without pyplot's global state, with users' text in whichever script it is."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eclad_rapids._progress import log
from eclad_rapids._terminal import escaped, printable
from eclad_rapids.report.pictures import data_uri

if TYPE_CHECKING:
    from eclad_rapids import Validation

_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9.5}
_DEFAULT_FONT = "DejaVu Sans"  # which comes with Matplotlib
_MAX_NUMBERED = 25
SCORE_TITLES = {
    "rc_pixels": "RC, DST in pixels",
    "ic_pixels": "IC, DST in pixels",
    "rc": "RC, the paper's DST",
    "ic": "IC, the paper's DST",
}


@cache
def _characters(family: str) -> frozenset[str]:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(map(chr, font_manager.get_font(path).get_charmap()))


@cache
def _family_with(character: str) -> str | None:
    """Return an installed font family whose regular face has a character, if there is one."""
    fonts = font_manager.fontManager.ttflist
    regular = {font.name for font in fonts if (font.style, font.weight) == ("normal", 400)}
    # The Last Resort font claims every character, but draws only placeholder boxes.
    families = [_DEFAULT_FONT, *sorted(name for name in regular if "Last Resort" not in name)]
    return next((family for family in families if character in _characters(family)), None)


def font_style(texts: Iterable[object]) -> Any:
    """Return Matplotlib's settings for some texts, with the fonts that it must fall back on."""
    characters = set(printable("".join(map(str, texts))))
    if missing := sorted(each for each in characters if _family_with(each) is None):
        log.warning(
            "No installed font has the characters %s, so charts show their codes. Install one "
            "that has, such as Noto Sans CJK, and delete Matplotlib's cached list of fonts.",
            "".join(missing[:10]),
        )
    others = set(filter(None, map(_family_with, characters))) - {_DEFAULT_FONT}
    return {"font.family": [_DEFAULT_FONT, *sorted(others)], "text.parse_math": False}


def legible(text: object) -> str:
    """Replace characters that would all be drawn as the same box with their codes."""
    return "".join(c if _family_with(c) else escaped(c) for c in printable(str(text)))


class _ShownFigure(Figure):
    """A figure that a notebook shows even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        return _png(self)


@contextmanager
def new_figure(width: float, height: float, texts: Iterable[object] = ()) -> Iterator[Figure]:
    """Start a figure that can draw the user's `texts`, once they are made `legible`."""
    with matplotlib.rc_context(_STYLE | font_style(texts)):
        yield _ShownFigure(figsize=(width, height), layout="constrained")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def png_uri(figure: Figure) -> str:
    return data_uri(_png(figure), "image/png")


def _scatter(axes: Axes, validation: Validation, suffix: str) -> None:
    """Plot each concept's |importance| against its DST.

    `suffix` picks the form of DST: "_pixels", or "" for the paper's sum.
    """
    concepts = validation.concepts
    scores = validation.per_pixel if suffix else validation.summed
    distances, importances = concepts[f"dst{suffix}"], concepts["importance"].abs()
    primitives = validation.primitives[["name", "important"]].values
    for position, (name, important) in enumerate(primitives):
        nearest = concepts[f"primitive{suffix}"] == name
        axes.scatter(
            distances[nearest],
            importances[nearest],
            color=f"C{position % 10}",
            marker="o" if important else "x",
            label=f" {name} (important)" if important else f" {name}",
        )
    for concept in concepts.index[:_MAX_NUMBERED]:
        place = (distances[concept], importances[concept])
        label = legible(f"{concept} {validation._review.name(concept) or ''}".strip())
        axes.annotate(label, place, (4, 3), textcoords="offset points", fontsize=8)
    axes.axvline(scores.threshold, color="grey", linestyle="--", linewidth=1)
    axes.set_xlim(left=0)
    axes.set_ylim(-0.05, 1.1 * (importances.max() or 1))
    axes.set_xlabel(f"{'DST in pixels' if suffix else 'Summed DST'} to the nearest primitive")
    axes.set_ylabel("Size of the importance")


def association_figure(validation: Validation, *, both_forms: bool = True) -> Figure:
    """Draw importance against the distance to the nearest primitive.

    This is the paper's Figure 6. Without `both_forms`, only DST in pixels is drawn.
    """
    suffixes = ("_pixels", "") if both_forms else ("_pixels",)
    names = [*validation.primitives["name"], *validation.concepts.get("name", ())]
    with new_figure(11 if both_forms else 4.6, 3.9, names) as figure:
        panels = figure.subplots(1, len(suffixes), squeeze=False)[0]
        for axes, suffix in zip(panels, suffixes, strict=True):
            _scatter(axes, validation, suffix)
        handles, labels = panels[0].get_legend_handles_labels()
        labels = list(map(legible, labels))
        columns = 5 if both_forms else 2
        figure.legend(
            handles[:20], labels[:20], loc="outside upper center", ncols=columns, frameon=False
        )
        return figure


def _box(axes: Axes, row: int, values: np.ndarray, colour: str) -> None:
    if not len(values):
        by_row = axes.get_yaxis_transform()
        axes.text(0.5, row, "undefined", transform=by_row, ha="center", va="center", color="grey")
        return
    axes.boxplot(
        values,
        positions=[row],
        widths=0.6,
        orientation="horizontal",
        showfliers=False,
        patch_artist=True,
        boxprops={"facecolor": colour, "alpha": 0.35},
        medianprops={"color": "black"},
    )
    axes.plot(values, np.full(len(values), row), ".", color=colour)


def box_chart(cells: pd.DataFrame) -> str:
    """Draw one dataset's scores across seeds, with a box for each `label`, as a data URI.

    This is the paper's Figure 7.
    """
    groups = list(cells.groupby("label", sort=False))
    methods = list(dict.fromkeys(cells["method"]))
    with new_figure(11, 1.1 + 0.36 * len(groups), cells["label"]) as figure:
        panels = figure.subplots(1, len(SCORE_TITLES), sharey=True)
        for axes, (column, title) in zip(panels, SCORE_TITLES.items(), strict=True):
            for row, (_, group) in enumerate(groups):
                colour = f"C{methods.index(group['method'].iloc[0])}"
                _box(axes, row, group[column].dropna().to_numpy(float), colour)
            axes.set_title(title)
            axes.locator_params(axis="x", nbins=4)
            if column.startswith("ic"):
                axes.set_xlim(min(0, *cells[column].dropna(), 0) - 0.05, 1.05)
            else:
                axes.set_xlim(right=0)
                axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        panels[0].set_yticks(range(len(groups)), [legible(label) for label, _ in groups])
        panels[0].set_ylim(len(groups) - 0.5, -0.5)
        return png_uri(figure)
