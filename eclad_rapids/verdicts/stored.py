"""Reading an audit's trials and effects from its store, whichever release has written it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from eclad_rapids.checks.framing import ALL_CLASSES
from eclad_rapids.experiments.edit import CONCEPT, MASKS
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.trials import Trials
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.policy import Policy

SECTION = "audit"


def has_trials(details: dict[str, Any]) -> bool:
    return "n_tests" in details


def trials_of(run: StoredRun) -> Trials | None:
    return Trials.read(run.store, SECTION) if has_trials(run.attributes[SECTION]) else None


def recorded_in_training(run: StoredRun) -> np.ndarray | None:
    """Flag the images that the model's record lists, and their twins, if an audit has read one."""
    name = f"{SECTION}/seen_in_training"
    return run.store.read(name) > 0 if name in run.attributes["arrays"] else None


def effects_of(run: StoredRun) -> dict[Test, Effect]:
    details = run.attributes[SECTION]
    if (trials := trials_of(run)) is None:
        return {effect.test: effect for effect in _summaries(run, details)}
    return trials.effects(Policy.of_audit(details).limits.chance_for_each(details["n_tests"]))


def _summaries(run: StoredRun, details: dict[str, Any]) -> Iterator[Effect]:
    """Yield the effects of an audit that kept only their summaries."""
    position = run.plan.class_names.index
    for row in details.get("aspects", ()):
        yield Effect.of_summary(row["exchanged"], position(row["class"]), row)
    for row in details.get("framing", ()):
        flips = {f"take_out_{name}": row[name] for name in ("flips", "sham_flips")}
        yield Effect.of_summary(row["change"], ALL_CLASSES, flips | {"pairs": row["images"]})
    for row in details.get("mask_tests", ()):
        if "pairs" in row:
            yield Effect.of_summary(MASKS, position(row["classes"][0]), row)
    if run.summary.experiments is not None:
        for concept, row in run.summary.experiments.iterrows():
            yield Effect.of_summary(CONCEPT, concept, row)
