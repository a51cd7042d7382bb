"""ConceptSHAP from start to finish: fit, evaluate subsets, locate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.execution.batching import Batching
from eclad_rapids.methods.base.method import Extraction, Locator, Method
from eclad_rapids.methods.conceptshap import worker
from eclad_rapids.methods.conceptshap.shapley import shapley_design
from eclad_rapids.models.behaviour import aligned_layers
from eclad_rapids.models.layer_choice import choose_one_layer
from eclad_rapids.models.layers import Layer
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.runs.stored_run import StoredRun

_MAX_CONCEPTS = 200
_COMPLETE_ENOUGH = 0.8


def _prepare(
    inputs: Inputs, settings: Settings, names: Sequence[str] | None
) -> tuple[tuple[Layer, ...], str]:
    """Refuse inputs that ConceptSHAP cannot use, and choose the layer to tap."""
    require_range("For ConceptSHAP, --n-concepts", settings.n_concepts, 1, _MAX_CONCEPTS)
    sizes = np.bincount(inputs.images.classes)
    if len(sizes) < 2 or sizes.min() < worker.MIN_PER_CLASS:
        raise InputError(
            "ConceptSHAP measures accuracy on held-out images, so it needs two or more classes "
            f"with at least {worker.MIN_PER_CLASS} images each. Give more."
        )
    layers = aligned_layers(inputs.trace, names)
    return (choose_one_layer(inputs.module, layers, names),), "backward"


def _find_concepts(run: Extraction) -> dict[str, Any]:
    plan, store, runner = run.plan, run.store, run.runner
    run.capture(worker.capture)
    with run.watch.stage("fit"):
        # The loop runs once, only to show a progress bar.
        for _ in track([None], "Learning the concepts", 1):
            fitted = runner.journal.once(worker.FIT_RECORD, lambda: runner.session.call(worker.fit))
    with run.watch.stage("shapley"):
        subsets, weights = shapley_design(plan.settings.n_concepts, plan.settings.seed)
        tasks = runner.over(math.ceil(len(subsets) / worker.SUBSETS_PER_TASK))
        records = tasks.each("subsets", "Evaluating subsets", worker.evaluate_subsets, subsets)
    concepts = worker.Concepts(fitted["vectors"].T, fitted["thresholds"])
    run.locate(plan.settings.n_concepts, worker.locate, concepts)
    chance = 1 / plan.n_classes
    accuracies = np.concatenate([record["accuracy"] for record in records])
    completeness = (accuracies - chance) / (fitted["accuracy"] - chance)
    # Rounding would otherwise turn values that are all zero into a ranking.
    run.put_importance((weights @ completeness).round(12))
    store.put("conceptshap/vectors", concepts.vectors, "concept", "channel")
    store.put("conceptshap/thresholds", concepts.thresholds, "concept")
    details = {"completeness": completeness[-1], "completeness_of_none": completeness[0]}
    warnings = []
    if completeness[-1] < _COMPLETE_ENOUGH:
        warnings.append(
            f"The concepts keep only {completeness[-1]:.0%} of the model's accuracy above chance. "
            "Raise --n-concepts."
        )
    return {"conceptshap": details | {"subsets": len(subsets)}, "warnings": warnings}


def _locator(run: StoredRun, module: nn.Module, batching: Batching) -> Locator:
    engine, store = worker.Engine(module, run.plan, batching), run.store
    concepts = worker.Concepts(
        store.read("conceptshap/vectors"), store.read("conceptshap/thresholds")
    )
    return lambda pixels, _novel_beyond: engine.locate(pixels, concepts)


METHOD = Method(_prepare, worker.ConceptShapWorker, _find_concepts, _locator)
