"""The verdict on a run, and on its audit if it has one, in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._formatting import percent
from eclad_rapids.errors import some_of
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, OUTCOMES
from eclad_rapids.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from eclad_rapids.audits.results import Audit

_SHORTCUT_FROM = 0.5  # of a class's evidence, without --fail-above
_MIN_REMOVAL_RATIO = 2  # the effect of removing a concept, over that of a random region
_STABLE_FROM = 0.5  # for the lower bound of |RI| as a share of it, and the IoU under other seeds
_CONFOUNDED_FROM = 0.25  # for both the explained share of variance and the concept's |RI|


class Finding(NamedTuple):
    """Holds one statement of a verdict, and whether it is good or bad news."""

    tone: str  # good, doubt, bad or plain
    text: str


def verdict(run: StoredRun, audit: "Audit | None") -> tuple[Finding, list[Finding]]:
    """Return a headline, and the findings behind it."""
    opening = list(_opening_findings(run))
    if audit is None:
        advice = " No audit has tested the concepts yet." if run.n_concepts else ""
        if run.attributes["warnings"]:
            headline = Finding("doubt", f"Read the cautions below first.{advice}")
        else:
            headline = Finding(
                "plain", f"Check that the top concepts lie where they should.{advice}"
            )
        return headline, opening
    location = _location_finding(run, audit)
    findings = [
        location,
        *_unjudged_findings(run, audit),
        *_experiment_findings(run),
        *_top_concept_findings(run, audit),
        *_confounder_findings(audit),
    ]
    if location.tone == "bad":
        headline = Finding("bad", "The model probably relies on a shortcut.")
    elif run.attributes["warnings"] or any(finding.tone == "doubt" for finding in findings):
        headline = Finding("doubt", "There are reasons for doubt.")
    elif location.tone == "good":
        headline = Finding("good", "The model looks where it should.")
    else:
        headline = Finding("plain", "The top concept holds up. Its place was not checked.")
    return headline, opening + findings


def _opening_findings(run: StoredRun) -> Iterator[Finding]:
    """Yield what the run says by itself: the accuracy, the top concept, and what has none."""
    summary = run.summary
    text = f"The model is right on {percent(run.accuracy)} of these images."
    for top in summary.report_order[:1].tolist():
        meaning = wording.headline(summary, top)
        area = np.average(summary.area[top], weights=summary.class_sizes)
        text += (
            f" Concept {top} ranks first, and covers {percent(area)} of them: "
            f"{meaning[0].lower()}{meaning[1:]}."
        )
    yield Finding("plain", text)
    if note := wording.no_local_evidence(run):
        yield Finding("plain", note)


def _location_finding(run: StoredRun, audit: "Audit") -> Finding:
    """Judge whether the evidence lies at the marked regions."""
    if not run.traits.locates_evidence:
        return Finding("plain", "This method cannot look for shortcuts outside masks.")
    if (table := audit.shortcuts) is None:
        return Finding("plain", "No masks were given, so shortcuts were not looked for.")
    limit = run.attributes["audit"]["fail_above"]
    beyond = classes_beyond(table, _SHORTCUT_FROM if limit is None else limit)
    if not beyond.empty:
        worst = beyond.iloc[0]
        concepts = worst["concepts"]
        densest = f", most densely in concept {concepts[0]}" if concepts else ""
        return Finding(
            "bad",
            f"{percent(worst['evidence_outside'])} of the evidence for “{worst['class']}” lies "
            f"outside the marked regions{densest}.",
        )
    judged = table[table["judged"]]
    if judged.empty:
        return Finding("doubt", "The model's evidence lies nowhere in particular.")
    inside = 1 - judged["evidence_outside"].max()
    area = 1 - judged["area_outside"].mean()
    if inside <= area:
        return Finding(
            "doubt",
            f"Only {percent(inside)} of the evidence is at the marked regions, which with their "
            f"margin take up {percent(area)} of the image. That is no better than chance.",
        )
    share = f"At least {percent(inside)}" if inside < 1 else "All"
    return Finding(
        "good",
        f"{share} of the evidence for {some_of(f'“{c}”' for c in judged.index)} is at the marked "
        f"regions, which with their margin take up {percent(area)} of the image.",
    )


def _unjudged_findings(run: StoredRun, audit: "Audit") -> Iterator[Finding]:
    """Yield a finding if the evidence for some classes is too faint to judge."""
    if (table := audit.shortcuts) is None:
        return
    faint = table.index[~table["judged"]].difference(run.no_local_evidence, sort=False)
    if len(faint):
        names = some_of(f"“{name}”" for name in faint)
        yield Finding("plain", f"The evidence for {names} is too faint to judge where it lies.")


def _experiment_findings(run: StoredRun) -> Iterator[Finding]:
    """Yield the count of each outcome, and what the experiments on the top concept showed."""
    summary = run.summary
    if summary.experiments is None or not run.n_concepts:
        return
    counts = summary.experiments["outcome"].value_counts()
    outcomes = ", ".join(f"{counts[name]} {name}" for name in OUTCOMES if name in counts)
    yield Finding("good" if CONFIRMED in counts else "doubt", f"Concepts tested: {outcomes}.")
    top = int(summary.report_order[0])
    yield Finding("plain", f"Concept {top}: {wording.experiment_sentences(summary, top)}")


def _top_concept_findings(run: StoredRun, audit: "Audit") -> Iterator[Finding]:
    """Yield a finding on the top concept's stability, and without experiments on its removal."""
    if not run.n_concepts:
        return
    top = int(run.summary.report_order[0])
    row = audit.concepts.loc[top]
    if run.summary.experiments is None and not np.isnan(row["removal"]):
        yield Finding(
            "good" if row["removal"] > _MIN_REMOVAL_RATIO * row["random_removal"] else "doubt",
            f"Filling in concept {top} moves the model's log-odds by {row['removal']:.2f}, against "
            f"{row['random_removal']:.2f} for a random region of its size.",
        )
    if np.isnan(row["low"]):
        return
    text = f"The size of its importance is between {row['low']:.2f} and {row['high']:.2f}."
    if not np.isnan(row["stability"]):
        text += (
            f" With other seeds, the closest concept overlaps it by {percent(row['stability'])}."
        )
    is_shaky = row["low"] < _STABLE_FROM * abs(row["importance"]) or row["stability"] < _STABLE_FROM
    yield Finding("doubt" if is_shaky else "good", text)


def _confounder_findings(audit: "Audit") -> Iterator[Finding]:
    """Yield a finding for the strongest confounder of an important concept, if there is one."""
    importance = audit.concepts["importance"].abs()
    for row in audit.confounders.itertuples():
        if row.significant and min(row.explained, importance[row.concept]) >= _CONFOUNDED_FROM:
            yield Finding(
                "doubt",
                f"Within a class, “{row.column}” explains {percent(row.explained)} of the "
                f"variation in the area of concept {row.concept}.",
            )
            return


def classes_beyond(shortcuts: pd.DataFrame, limit: float) -> pd.DataFrame:
    """Return the judged classes with more evidence outside than the limit, the strongest first."""
    beyond = shortcuts[shortcuts["judged"] & (shortcuts["evidence_outside"] > limit)]
    return beyond.reset_index().sort_values("strength", ascending=False)
