"""Findings about the concepts: what the experiments showed, and the signs of an artefact."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._formatting import listed, percent
from eclad_rapids.audits.findings.finding import (
    DOUBT,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    Finding,
    remedies,
)
from eclad_rapids.audits.findings.whole_image import MIN_FLIPS
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, EXPERIMENTS, OUTCOMES
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.stored_run import StoredRun

_MAX_AREA = 0.25  # A larger concept overlaps itself and the frame wherever it lies.
_SAME_PLACE_FROM = 0.7
_AT_EDGE_FROM = 0.85
_SAME_PIXELS_FROM = 0.75
_SAME_PIXELS_MARGIN = 0.25  # over the best match in an image of another class
_OUTSIDE_FROM = 0.75
_MARKED_FROM = 0.85
_CONCEPT_BONUS = 1.5  # A concept says more than the frame or the pattern that it is a part of.
_STABLE_FROM = 0.5  # for the lower bound of |RI| as a share of it, and the IoU under other seeds
_CONFOUNDED_FROM = 0.25  # for both the explained share of variance and the concept's |RI|

SAME_PLACE, AT_EDGE, SAME_PIXELS = "same place", "at the edge", "same pixels"
OUTSIDE = "outside what is found"
_PHRASES = {
    OUTSIDE: "lies outside the things that it finds",
    SAME_PLACE: "is always in one place",
    AT_EDGE: "lies at the edge",
    SAME_PIXELS: "has nearly the same pixels each time",
}


def signs_of(row: dict[str, Any]) -> list[str]:
    """Return the signs of an artefact that a row of `measure_artefacts` shows."""
    if row.get("outside_found", 1) < _OUTSIDE_FROM:
        return []  # It is the very thing that the model finds.
    context = [OUTSIDE] if "outside_found" in row else []
    if row["area"] > _MAX_AREA:
        return context
    needed = max(_SAME_PIXELS_FROM, row["same_pixels_elsewhere"] + _SAME_PIXELS_MARGIN)
    shown = {
        SAME_PLACE: row["same_place"] >= _SAME_PLACE_FROM,
        AT_EDGE: row["at_edge"] >= _AT_EDGE_FROM,
        SAME_PIXELS: row["same_pixels"] >= needed,
    }
    return context + [sign for sign, is_shown in shown.items() if is_shown]


def roaming_concepts(rows: list[dict[str, Any]]) -> list[int]:
    """Return the small confirmed concepts that are not tied to the edge."""
    small = (row for row in rows if row["area"] <= _MAX_AREA)
    return [row["concept"] for row in small if AT_EDGE not in signs_of(row)]


def artefact_findings(run: StoredRun, rows: list[dict[str, Any]]) -> Iterator[Finding]:
    """Yield a finding for each confirmed concept with a sign, or one that says that none has."""
    suspects = [row for row in rows if signs_of(row)]
    yield from (_artefact_finding(run, row) for row in suspects)
    if rows and not suspects:
        text = (
            "No confirmed concept is a small thing that is always in one place, lies at the edge, "
            "or has nearly the same pixels each time."
        )
        if run.plan.task.is_spatial:
            text = "No confirmed concept lies mostly outside the things that the model finds."
        yield Finding(
            "artefact",
            NONE_FOUND,
            text,
            {"concepts": len(rows)},
        )


def _artefact_finding(run: StoredRun, row: dict[str, Any]) -> Finding:
    concept, signs, summary = row["concept"], signs_of(row), run.summary
    label, task = run.review.label(concept), run.plan.task
    assert summary.experiments is not None
    tested = summary.experiments.loc[concept]
    description = listed([_PHRASES[sign] for sign in signs])
    flips = max(tested[f"{name}_flips"] - tested[f"{name}_sham_flips"] for name in EXPERIMENTS)
    is_shortcut = flips >= MIN_FLIPS and (SAME_PIXELS in signs or len(signs) > 1)
    outcome, remark = DOUBT, "A tag or a mark does that, though a real cause can too."
    if signs == [OUTSIDE]:
        remark = "So it goes by their surroundings, which may differ where it is used."
    if (row.get("on_masks") or 0) >= _MARKED_FROM:
        outcome, remark = NOTE, "A tag would do that, but your masks mark it as a real cause."
    elif is_shortcut:
        outcome = SHORTCUT
    figures = {key: value for key, value in row.items() if key != "concept"}
    figures |= {name: float(tested[name]) for name in tested.index if name.endswith("flips")}
    return Finding(
        "artefact",
        outcome,
        f"The model uses {label}, which {description}. {remark} "
        f"{wording.experiment_sentences(summary, concept)}",
        figures | {"signs": signs, "effect": float(tested["effect"])},
        concept,
        cause=f"{label}, which {description}" if is_shortcut else f"{label} {description}",
        next_step=(
            f"Look at the pictures of {label}, and decide whether it should {task.decision}. "
            f"If not, {remedies(task, f'--remove {concept}', 'remove it from the data')}"
        ),
        weight=_CONCEPT_BONUS * float(tested["effect"]),
    )


def opening_findings(run: StoredRun) -> Iterator[Finding]:
    """Yield what the run says without an audit: the top concept, and the classes that have none."""
    summary = run.merged.summary
    for top in summary.report_order[:1].tolist():
        meaning = wording.headline(summary, top)
        area = float(summary.overall.area[top])
        text = (
            f"{run.review.title(top)} ranks first, and covers {percent(area)} of the images: "
            f"{meaning[0].lower()}{meaning[1:]}. {wording.experiment_sentences(summary, top)}"
        )
        yield Finding("top-concept", NOTE, text.rstrip(), {"area": area}, top)
    if note := wording.no_local_evidence(run):
        yield Finding("no-local-evidence", NOTE, note, {"classes": run.no_local_evidence})


def experiments_finding(run: StoredRun, *, is_explained: bool) -> Finding:
    """Count the concepts' outcomes. `is_explained` says that a shortcut was found without them."""
    assert run.summary.experiments is not None
    found = run.summary.experiments["outcome"].value_counts()
    counts = {name: int(found[name]) for name in OUTCOMES if name in found}
    parts = ", ".join(f"{count} {name}" for name, count in counts.items())
    text = f"Concepts tested: {parts}." if counts else "There were no concepts to test."
    if CONFIRMED in counts or is_explained:
        return Finding("concepts", NOTE, text, counts)
    return Finding(
        "concepts",
        DOUBT,
        f"{text} So a shortcut in one part of the image could have gone unseen.",
        counts,
        cause="no experiment shows what the model goes by",
        next_step="Have an expert look at the concepts' pictures, or check again with more images.",
    )


def stability_findings(run: StoredRun, concepts: pd.DataFrame) -> Iterator[Finding]:
    """Say how sure the top concept is. That concerns the explanation, so it is only a note."""
    for top in run.summary.report_order[:1].tolist():
        row = concepts.loc[top]
        if np.isnan(row["low"]):
            return
        low, high, overlap = row["low"], row["high"], row["stability"]
        label = run.review.label(top)
        text = f"The size of the importance of {label} is between {low:.2f} and {high:.2f}."
        if not np.isnan(overlap):
            text += f" With other seeds, the closest concept overlaps it by {percent(overlap)}."
        if low < _STABLE_FROM * abs(row["importance"]) or overlap < _STABLE_FROM:
            text += " Another run may well give another top concept."
        figures = row[["low", "high", "stability"]].dropna().to_dict()
        yield Finding("stability", NOTE, text, figures, top)


def confounder_findings(run: StoredRun, rows: list[dict[str, Any]]) -> Iterator[Finding]:
    """Yield a finding for the strongest confounder of an important concept, if there is one.

    One that a review sets aside must not hide the next, so that one follows.
    """
    for row in rows:
        concept, column = row["concept"], row["column"]
        size = min(row["explained"], abs(run.summary.importance[concept]))
        if row["significant"] and size >= _CONFOUNDED_FROM:
            yield Finding(
                "confounder",
                DOUBT,
                f"Within a class, “{column}” explains {percent(row['explained'])} of the "
                f"variation in the area of {run.review.label(concept)}.",
                {"column": column, "explained": row["explained"]},
                concept,
                cause=f"{run.review.label(concept)} follows the column “{column}”",
                next_step=f"Compare the accuracy between the values of “{column}”.",
            )
            if run.review.entry(concept).judgement != EXPECTED:
                return
