"""The report of one run."""

from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids.audits.results import read_audit
from eclad_rapids.report import charts, pictures
from eclad_rapids.report.audit_section import audit_values, pair_pictures
from eclad_rapids.report.pages import as_text
from eclad_rapids.report.tiles import Tiles
from eclad_rapids.report.verdict_section import verdict_values
from eclad_rapids.runs import wording
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.validation.results import Correctness, Validation, read_validation

# These bound the page's size, however many classes and concepts there are.
_MAX_CLASSES_PER_CONCEPT, _MAX_ACCURACY_ROWS, _MAX_RANKED = 8, 12, 200


def run_values(run: StoredRun) -> dict[str, Any]:
    """Return the values for the template of a run's report."""
    return _Page(run).values()


def score_rows(validation: Validation) -> dict[str, Correctness]:
    """Return the scores under each form of DST, by the title of their row."""
    return {"DST in pixels": validation.per_pixel, "The paper's summed DST": validation.summed}


class _Page:
    """A builder of the values that a run's report shows."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._summary = run.summary
        self._images = run.images()
        self._colours = pictures.concept_colours(self._summary.ranking)
        self._tiles = Tiles(run)
        self._pairs = pair_pictures(run)

    def values(self) -> dict[str, Any]:
        run = self._run
        accuracy = self._images.groupby("class", sort=False)["correct"].agg(["size", "mean"])
        if len(accuracy) > _MAX_ACCURACY_ROWS:
            accuracy = accuracy.nsmallest(_MAX_ACCURACY_ROWS, "mean")
        audit = read_audit(run.path)
        order = self._summary.report_order[:_MAX_RANKED].tolist()
        concepts = [self._concept(concept) for concept in order]
        return {
            "verdict": verdict_values(run, audit, self._pairs),
            "audit": None if audit is None else audit_values(run, audit),
            "name": run.path.name.removesuffix(".zarr"),
            "model": Path(run.attributes["model"]["name"]).name,
            "method": run.traits,
            "warnings": run.attributes["warnings"],
            "n_images": len(self._images),
            "n_classes": len(run.plan.class_names),
            "n_concepts": run.n_concepts,
            "accuracy": run.accuracy,
            "class_accuracy": list(accuracy.itertuples(name=None)),
            "concepts": concepts,
            "pictured_concepts": {each["number"] for each in concepts if each["has_examples"]},
            "is_tested": self._summary.experiments is not None,
            "maps": self._tiles.whole_images(self._colours),
            "validation": self._validation(),
            "settings": self._settings(),
        }

    def _concept(self, concept: int) -> dict[str, Any]:
        summary, names = self._summary, self._summary.class_names
        tiles, experiments = self._tiles.by_class(concept), summary.experiments
        effect = None if experiments is None else experiments.at[concept, "effect"]
        shown_classes = summary.classes_to_show(concept)[:_MAX_CLASSES_PER_CONCEPT]
        return {
            "number": concept,
            "colour": pictures.hex_colour(self._colours[concept]),
            "importance": summary.importance[concept],
            "area": np.average(summary.area[concept], weights=summary.class_sizes),
            "headline": wording.headline(summary, concept),
            "details": wording.details(summary, concept),
            "effect": effect,
            "bar": abs(summary.importance[concept])
            if effect is None
            else np.nan_to_num(effect).clip(0, 1),
            "is_elsewhere": np.delete(summary.area[concept], shown_classes).any(),
            "pair": self._pairs.get(concept),
            "has_examples": bool(tiles) or concept in self._pairs,
            "classes": [
                {
                    "name": names[k],
                    "area": summary.area[concept, k],
                    "presence": summary.presence[concept, k],
                    "tiles": tiles.get(names[k], []),
                }
                for k in shown_classes
            ],
        }

    def _validation(self) -> dict[str, Any] | None:
        validation = read_validation(self._run.path)
        if validation is None:
            return None
        return {
            "n_images": self._run.attributes["validation"]["n_images"],
            "scores": score_rows(validation),
            "chart": charts.association_chart(validation),
            "concepts": validation.concepts.head(_MAX_RANKED).reset_index().to_dict("records"),
        }

    def _settings(self) -> dict[str, str]:
        attributes = self._run.attributes
        model, hardware = attributes["model"], attributes["hardware"]
        fallbacks = [fallback["message"] for fallback in attributes.get("fallbacks", [])]
        facts = {
            "model": model["name"],
            "weights": model["weights"],
            "weights fingerprint": model["fingerprint"][:16],
            "data": attributes["data"]["root"],
            "data fingerprint": attributes["data"]["fingerprint"][:16],
            **self._run.settings,
            **self._run.traits.facts(attributes),
            "device": f"{hardware['workers']} × {hardware['device']}",
            "fallbacks": fallbacks or None,  # None leaves the row out.
            "seconds": [f"{stage} {time:.1f}" for stage, time in attributes["seconds"].items()],
            "versions": [" ".join(pair) for pair in attributes["versions"].items()],
        }
        return as_text(facts)
