"""How results show themselves in a notebook, and the figures that their `plot` gives."""

from __future__ import annotations

from collections.abc import Iterable
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from eclad_rapids._formatting import percent
from eclad_rapids.checks.finding import DOUBT, SHORTCUT
from eclad_rapids.report import pictures
from eclad_rapids.report.case_pictures import (
    CasePicture,
    case_picture,
    preview_picture,
    typical_tiles,
)
from eclad_rapids.report.charts import legible, new_figure, png_uri
from eclad_rapids.report.pages import render
from eclad_rapids.report.run_page import ranking_rows
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import EXPERIMENTS
from eclad_rapids.runs.regions import masks_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.windows import Window

if TYPE_CHECKING:
    from eclad_rapids import Audit, Consistency, Explanation, Fairness, Validation

_MAX_ROWS, _MAX_PAIRS, _TILES, _PICTURED = 10, 30, 4, 3
_LINE_STYLES: Any = ("solid", "dashed", "dotted", "dashdot")


def _html(title: str, sentences: Iterable[str], table: pd.DataFrame, figure: Figure) -> str:
    shown = table.head(_MAX_ROWS).map(lambda c: f"{c:z.2f}" if isinstance(c, float) else c)
    return render(
        "notebook.html",
        title=title,
        sentences=list(sentences),
        table=shown,
        n_rows=len(table),
        chart=png_uri(figure),
    )


def run_html(run: StoredRun) -> str:
    rows = [
        (run.review.title(row["number"]), row["importance"], percent(row["area"]), row["headline"])
        for row in ranking_rows(run, run.n_concepts)
    ]
    if run.plan.task.has_accuracy:
        facts = (
            f"The model is right on {percent(run.accuracy)} of {run.plan.n_images:,} images in "
            f"{run.plan.n_classes:,} classes."
        )
    else:
        facts = run.answers.sentence()
    facts += f" The concepts were found by {run.traits.title}."
    sentences = filter(None, [facts, wording.no_local_evidence(run), *run.attributes["warnings"]])
    table = pd.DataFrame(rows, columns=["concept", "importance", "area", "meaning"])
    return _html(f"Run {run.path.name}", sentences, table, run_figure(run, _PICTURED))


def run_figure(run: StoredRun, top: int) -> Figure:
    rows, windows = ranking_rows(run, top), run.store.read("image_window")
    titles = [f"{run.review.title(row['number'])}: {row['headline']}" for row in rows]
    with new_figure(8, 0.2 + 2.1 * len(rows), titles) as figure:
        if not rows:
            figure.text(0.5, 0.5, "The run has no concepts.", ha="center", va="center")
            return figure
        panels = figure.subfigures(len(rows), squeeze=False)[:, 0]
        for panel, row, title in zip(panels, rows, titles, strict=True):
            panel.suptitle(fill(legible(title), 100), x=0.01, ha="left", fontsize=10)
            places = panel.subplots(1, _TILES)
            for axes in places:
                axes.set_axis_off()
            tiles = typical_tiles(run.merged, row["number"], _TILES)
            for axes, tile in zip(places, tiles, strict=False):
                case = preview_picture(tile.pixels, Window(*windows[tile.image]))
                _show(axes, case)
                _outline(axes, case, tile.mask, row["colour"])
        return figure


def _show(axes: Axes, case: CasePicture) -> None:
    width, height = case.picture.size
    axes.imshow(np.asarray(case.picture), extent=(0, width, height, 0))
    axes.set_autoscale_on(False)
    axes.set_axis_off()


def _outline(
    axes: Axes, case: CasePicture, mask: np.ndarray, colour: Any, style: str = "solid"
) -> None:
    """Draw a line around a mask of the model's input, where that lies in the picture."""
    if not mask.any():
        return
    sides = zip(case.window.spans, mask.shape, case.picture.size[::-1], strict=True)
    y, x = (
        (start + (np.arange(-1, cells + 1) + 0.5) / cells * (stop - start)) * pixels
        for (start, stop), cells, pixels in sides
    )
    lines = axes.contour(x, y, np.pad(mask, 1), [0.5], colors=[colour], linestyles=[style])
    lines.set_linewidth(1)
    lines.set_path_effects([withStroke(linewidth=2, foreground="white")])


def _concepts_in(explanation: Explanation) -> list[int]:
    return [concept for concept in explanation._ranking.tolist() if explanation.area[concept] > 0]


def _answer_phrase(explanation: Explanation) -> str:
    return f"answers “{explanation.predicted}”" if explanation.predicted else "gives no class"


def explanation_html(explanation: Explanation) -> str:
    rows = [
        (explanation._review.title(concept), percent(explanation.area[concept]))
        for concept in _concepts_in(explanation)
    ]
    sentences = [f"The model {_answer_phrase(explanation)}."]
    if explanation.novel_area:
        sentences.append(f"{percent(explanation.novel_area)} of the image is novel.")
    table = pd.DataFrame(rows, columns=["concept", "area"])
    return _html(f"Explanation of {explanation.name}", sentences, table, explanation.plot())


def explanation_figure(explanation: Explanation, top: int) -> Figure:
    concepts, source = _concepts_in(explanation)[:top], explanation._picture
    window = explanation._window
    if isinstance(source, Source):
        case = case_picture(source, 0, window, explanation._size)
    else:
        blank = np.full((*explanation._regions.shape[-2:], 3), 128, np.uint8)
        case = preview_picture(blank if source is None else source, window)
    colours = pictures.concept_colours(explanation._ranking) / 255
    titles = [explanation._review.title(concept) for concept in concepts]
    heading = f"{explanation.name}: the model {_answer_phrase(explanation)}"
    with new_figure(9, 4, [*titles, heading]) as figure:
        figure.suptitle(legible(heading))
        plain, outlined = figure.subplots(1, 2)
        _show(plain, case)
        _show(outlined, case)
        handles, masks = [], masks_of(explanation._regions, concepts)
        for place, (concept, mask) in enumerate(zip(concepts, masks, strict=True)):
            style = _LINE_STYLES[place % len(_LINE_STYLES)]
            _outline(outlined, case, mask, colours[concept], style)
            handles.append(Line2D([], [], color=colours[concept], linestyle=style))
        if handles:
            labels = list(map(legible, titles))
            figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
        return figure


def audit_html(audit: Audit) -> str:
    rows = [
        (check["outcome"], check["text"])
        for check in audit.checks
        if check["outcome"] in (SHORTCUT, DOUBT) or check["judgement"]
    ]
    sentences = [audit.verdict, f"Next step: {audit.next_step}"]
    table = pd.DataFrame(rows, columns=["outcome", "finding"])
    return _html(f"Audit of {audit.run.path.name}: {audit.outcome}", sentences, table, audit.plot())


def audit_figure(audit: Audit) -> Figure:
    review, rows = audit._run.review, {}
    if (experiments := audit.experiments) is not None:
        for concept, row in experiments.head(_MAX_ROWS).iterrows():
            rows[f"{review.title(concept)}: {row['outcome']}"] = row
    for check in audit.checks:
        if {"class", "paste_low"} <= set(check["figures"]):  # an aspect of the whole image
            outcome = check["judgement"] or check["outcome"]
            about = f" of “{check['figures']['class']}”" if len(audit.classes) > 2 else ""
            if len(rows) < 3 * _MAX_ROWS:
                rows[f"The {check['kind']}{about}: {outcome}"] = check["figures"]
    with new_figure(8, 1.3 + 0.35 * len(rows), rows) as figure:
        axes = _rows_axes(figure, list(rows), neutral=0)
        styles = (("Brought in", "o", -0.14), ("Taken out", "s", 0.14))
        for name, (label, marker, shift) in zip(EXPERIMENTS, styles, strict=True):
            low, effect, high = (
                np.array([row[f"{name}_{measure}"] for row in rows.values()], float)
                for measure in ("low", "effect", "high")
            )
            places = np.arange(len(rows)) + shift
            (points,) = axes.plot(effect, places, marker, label=label)
            axes.hlines(places, low, high, color=points.get_color())
        axes.set_xlabel("Effect beyond the sham's, and 95% interval")
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        return figure


def _rows_axes(figure: Figure, titles: list[str], *, neutral: float) -> Axes:
    """Make axes with a titled row for each thing, and a line at the value that means nothing."""
    axes = figure.subplots()
    axes.set_yticks(range(len(titles)), [fill(legible(title), 48) for title in titles])
    axes.set_ylim(max(1, len(titles)) - 0.5, -0.5)
    axes.axvline(neutral, color="grey", linestyle="--", linewidth=1)
    return axes


def consistency_html(result: Consistency) -> str:
    sentences = ["A score of 1 means that all methods agree. The baseline is the score by chance."]
    title = f"Consistency {result.path.name}"
    return _html(title, sentences + result.warnings, result.models, result.plot())


def consistency_figure(result: Consistency) -> Figure:
    matrix = result.matrix
    with new_figure(6, 4.6) as figure:
        axes = figure.subplots()
        axes.imshow(matrix, cmap="Blues", vmin=min(0, matrix.min(axis=None)), vmax=1)
        axes.set_xticks(range(len(matrix)), matrix.columns, rotation=30, ha="right")
        axes.set_yticks(range(len(matrix)), matrix.index)
        for (y, x), value in np.ndenumerate(matrix.to_numpy()):
            colour = "white" if value > 0.6 else "black"
            axes.text(x, y, f"{value:z.2f}", ha="center", va="center", color=colour)
        axes.set_title(f"Mean cosine {result.score:.2f}, against {result.baseline:.2f} by chance")
        return figure


def fairness_html(result: Fairness) -> str:
    sentences = ["A score above 0.5 leans to the concept a, and one below to b.", *result.warnings]
    table = result.pairs[["label", "a", "b", "score", "low", "high", "verdict"]]
    return _html(f"Fairness {result.path.name}", sentences, table, result.plot())


def fairness_figure(result: Fairness) -> Figure:
    pairs = result.pairs.sort_values("lean", ascending=False, kind="stable").head(_MAX_PAIRS)
    titles = [f"“{p.label}”: {p.a} against {p.b}, {p.verdict}" for p in pairs.itertuples()]
    with new_figure(8, 1 + 0.35 * len(pairs), titles) as figure:
        axes = _rows_axes(figure, titles, neutral=0.5)
        axes.plot(pairs["score"], range(len(pairs)), "o")
        axes.hlines(range(len(pairs)), pairs["low"], pairs["high"])
        axes.set_xlim(-0.03, 1.03)
        axes.set_xlabel("Score and 90% interval (1 leans to the first)")
        return figure


def validation_html(validation: Validation) -> str:
    table = validation.concepts[["importance", "primitive_pixels", "dst_pixels", "aligned_pixels"]]
    table.insert(0, "concept", list(map(validation._review.title, table.index)))
    scores = validation.per_pixel
    sentences = [f"Concepts that are aligned with an important primitive: {scores.aligned}."]
    return _html("Validation", sentences, table, validation.plot())
