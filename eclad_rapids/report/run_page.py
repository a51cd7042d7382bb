"""The report of one run."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.audits.results import audit_of
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.options.reviews import DEFAULT_CASES
from eclad_rapids.repairs.paths import page_of_check
from eclad_rapids.report import charts, pictures
from eclad_rapids.report.audit_sections import audit_values
from eclad_rapids.report.case_choice import UNSURE_BELOW
from eclad_rapids.report.class_titles import ClassTitles
from eclad_rapids.report.commands import Commands, link_from
from eclad_rapids.report.first_screen import first_screen
from eclad_rapids.report.page_data import PageData
from eclad_rapids.report.pages import as_text, render, script_values
from eclad_rapids.report.stored_pairs import StoredPairs
from eclad_rapids.runs import wording
from eclad_rapids.runs.performance import TITLES, cell_text, confusion_counts, confusion_matrix
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.validation.correctness import Correctness
from eclad_rapids.verdicts.verdict import verdict_without_audit

if TYPE_CHECKING:
    from eclad_rapids import Validation

_PAGE_BYTES, _BYTES_PER_FURTHER_CASE = 14_900_000, 50_000
_MIN_PICTURE_BYTES = 4_000_000  # for all cases, even if the text alone fills the page
_MAX_PERFORMANCE_ROWS, _MAX_RANKED = 12, 50
_MAX_CONFUSED = 6  # classes, which each take a column


def run_page(
    run: StoredRun, validation: Validation | None, path: Path, cases: int, data: Any
) -> str:
    """Return a run's report. The cases' pictures share the bytes that all else leaves."""
    pairs, commands, titles = StoredPairs(run), Commands(path, run), ClassTitles.of(run)
    page_data = PageData(run, pairs, titles, cases, data)
    content = page_data.content
    content["command"] = shlex.join(["eclad", "review", commands.store, "--from"])
    values = _values(run, pairs) | script_values()
    values |= {"data": content, "commands": commands, "titles": titles}
    is_fresh_check = run.path.stem.endswith("-check")
    values["repair_page"] = is_fresh_check and link_from(path, page_of_check(run.path))
    values["validation"] = validation and _validation(run, validation)

    def rendered() -> str:
        census, remark = page_data.census(), page_data.pictures.remark
        return render("run.html", census=census, pictures_remark=remark, **values)

    limit = _PAGE_BYTES + _BYTES_PER_FURTHER_CASE * max(0, cases - DEFAULT_CASES)
    page_data.draw_cases(max(_MIN_PICTURE_BYTES, limit - len(rendered().encode())))
    page = rendered()
    if (size := len(page.encode())) > 1.005 * limit:
        log.warning("The report takes %.0f MB, as the run has so many classes.", size / 1e6)
    return page


def score_rows(validation: Validation) -> dict[str, Correctness]:
    """Return the scores under each form of DST, by the title of their row."""
    return {"DST in pixels": validation.per_pixel, "The paper's summed DST": validation.summed}


def _values(run: StoredRun, pairs: StoredPairs) -> dict[str, Any]:
    """Return the values for the parts of the page that need no script."""
    audit, summary = audit_of(run), run.merged.summary
    verdict = verdict_without_audit(run) if audit is None else audit._verdict
    return {
        "verdict": first_screen(run, verdict, pairs) | {"failure": audit and audit.failure},
        "pairs": pairs,
        "limits": Limits() if audit is None else audit._policy.limits,
        "audit": None if audit is None else audit_values(run, audit),
        "review": run.review,
        "name": run.path.name.removesuffix(".zarr"),
        "model": Path(run.attributes["model"]["name"]).name,
        "method": run.traits,
        "plan": run.plan,
        "n_concepts": len(summary.ranking),
        "n_measured": run.n_concepts,
        "task": run.plan.task,
        "accuracy": run.accuracy if run.plan.task.has_accuracy else None,
        "performance": _performance(run),
        "confusion": _confusion(run) if run.plan.task.has_accuracy else None,
        "unsure_below": UNSURE_BELOW,
        "concepts": ranking_rows(run, _MAX_RANKED),
        "is_tested": summary.experiments is not None,
        "settings": _settings(run) | ({} if audit is None else _policy(audit.policy)),
    }


def _performance(run: StoredRun) -> dict[str, Any]:
    """Return the titles and the rows of the table of how well the model does."""
    table, task = run.answers.performance(), run.plan.task
    # The accuracy and an image's recall are the sensitivity again.
    repeats = ["given", "sensitivity", "specificity", "auc"] if task.has_boxes else ["recall"]
    table = table.drop(columns=["accuracy", *repeats], errors="ignore")
    first = "Output" if task.targets else task.words.noun.capitalize()
    if len(table) > _MAX_PERFORMANCE_ROWS and task.is_labelled:
        table = table.nsmallest(
            _MAX_PERFORMANCE_ROWS, "sensitivity" if task.has_accuracy else table.columns[-1]
        )
        first = "Least accurate classes" if task.has_accuracy else "The weakest"
    elif len(table) > _MAX_PERFORMANCE_ROWS:
        table, first = table.nlargest(_MAX_PERFORMANCE_ROWS, "images"), "The most common"
    rows = [(name, *map(cell_text, table.columns, row)) for name, row in table.iterrows()]
    return {"titles": [first, *(TITLES[column] for column in table)], "rows": rows}


def _confusion(run: StoredRun) -> dict[str, Any]:
    """Return the confusion matrix, or if that would be too large the commonest confusions."""
    counts = confusion_counts(run.plan, run.answers)
    if len({*counts["class"], *counts["predicted"]}) <= _MAX_CONFUSED:
        matrix = confusion_matrix(run.plan, run.answers)
        titles = ["Class", *(f"Called “{name}”" for name in matrix)]
        return {"titles": titles, "rows": list(matrix.map("{:,}".format).itertuples())}
    errors = counts[counts["class"] != counts["predicted"]]
    rows = errors.nlargest(_MAX_PERFORMANCE_ROWS, "images").itertuples(index=False)
    return {"titles": ["Commonest confusions", "Called", "Images"], "rows": list(rows)}


def ranking_rows(run: StoredRun, limit: int) -> list[dict[str, Any]]:
    """Describe the first concepts, for a table."""
    summary, colours = run.merged.summary, pictures.hex_colours(run.summary.ranking)
    rows = []
    for concept in summary.report_order[:limit].tolist():
        importance, experiments = summary.importance[concept], summary.experiments
        effect = None if experiments is None else experiments.at[concept, "effect"]
        rows.append(
            {
                "number": concept,
                "colour": colours[concept],
                "importance": importance,
                "area": summary.overall.area[concept],
                "headline": wording.headline(summary, concept),
                "effect": effect,
                "bar": np.nan_to_num(abs(importance) if effect is None else effect).clip(0, 1),
            }
        )
    return rows


def _validation(run: StoredRun, validation: Validation) -> dict[str, Any]:
    return {
        "n_images": run.attributes["validation"]["n_images"],
        "scores": score_rows(validation),
        "chart": charts.png_uri(charts.association_figure(validation)),
        "concepts": validation.concepts.head(_MAX_RANKED).reset_index().to_dict("records"),
    }


def _settings(run: StoredRun) -> dict[str, str]:
    attributes = run.attributes
    model, hardware = attributes["model"], attributes["hardware"]
    fallbacks = [fallback["message"] for fallback in attributes.get("fallbacks", [])]
    facts = {
        "model": model["name"],
        "weights": model["weights"],
        "weights fingerprint": model["fingerprint"][:16],
        "data": run.image_root,
        "data fingerprint": attributes["data"]["fingerprint"][:16],
        **run.settings,
        **run.traits.facts(attributes),
        "device": f"{hardware['workers']} × {hardware['device']}",
        "fallbacks": fallbacks or None,  # None leaves the row out.
        "seconds": [f"{stage} {time:.1f}" for stage, time in attributes["seconds"].items()],
        "versions": [" ".join(pair) for pair in attributes["versions"].items()],
    }
    of_data = ("data", "data fingerprint", "size", "intensity_range", "seed", "seconds", "versions")
    return as_text({k: v for k, v in facts.items() if run.plan.task.has_model or k in of_data})


def _policy(policy: dict[str, Any]) -> dict[str, str]:
    """Describe the standard that the model was held to, if it is the user's own."""
    usual = asdict(Limits())
    floors = [f"{figure} {floor}" for figure, floor in policy["floors"].items()]
    for name, own in policy["class_floors"].items():
        floors += [f"{figure} {floor} for {name}" for figure, floor in own.items()]
    facts = {
        "policy": policy["name"],
        "policy's gate": policy["fail_on"],
        "policy's expected causes": policy["expected"],
        "policy's floors": floors,
        "policy's limits": [f"{n} {v}" for n, v in policy["limits"].items() if v != usual[n]],
    }
    return as_text({title: value or None for title, value in facts.items()})
