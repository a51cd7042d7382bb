"""The evidence method from start to finish: reference, capture, cluster, assign."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.errors import some_of
from eclad_rapids.execution.batching import Batching
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods.base.engine import Located
from eclad_rapids.methods.base.method import Extraction, Locator, Method
from eclad_rapids.methods.evidence import clustering, locality, worker
from eclad_rapids.methods.evidence.concepts import (
    Clusters,
    Concepts,
    Painter,
    merge_alike,
    merge_down_to,
)
from eclad_rapids.methods.evidence.engine import Engine
from eclad_rapids.methods.evidence.traits import MAX_REGIONS
from eclad_rapids.models.behaviour import layers_to_choose_from
from eclad_rapids.models.layer_choice import choose_fine_layers
from eclad_rapids.models.layers import Layer
from eclad_rapids.options.choices import MAX_CONCEPTS
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.tasks.head import NO_CLASS
from eclad_rapids.tasks.logit_location import CLASSES

_SINGLE_CLASS = (
    "With a single class there is nothing to contrast it with, so the evidence is whatever sets an "
    "image apart from the others of its class. Give images of other classes too."
)


def _prepare(
    inputs: Inputs, _settings: Settings, names: Sequence[str] | None
) -> tuple[tuple[Layer, ...], str]:
    layers = layers_to_choose_from(inputs.trace, names)
    return choose_fine_layers(inputs.module, layers, names), "backward"


def _find_concepts(run: Extraction) -> dict[str, Any]:
    plan, store, runner = run.plan, run.store, run.runner
    with run.watch.stage("reference"):
        runner.over(1).run(worker.REFERENCE_STAGE, "Measuring the usual", worker.measure_reference)
    _declare_arrays(run)
    # Another list of images gives another reference, so kept blocks are captured again.
    run.capture(worker.capture, redraw=worker.capture)
    with run.watch.stage("cluster"):
        classes, peaks = (store.read(name).ravel() for name in ("evidence_class", "evidence_peak"))
        strengths = locality.class_strengths(peaks, classes, plan.n_classes)
        sizes = np.bincount(classes[classes != NO_CLASS], minlength=plan.n_classes)
        clustered = _cluster(run, locality.are_faint(strengths))
        images = sizes.clip(max=clustering.IMAGES_TO_CLUSTER)
        by_class, warnings = _choose_clusters(clustered, images, strengths, plan)
        concepts = Concepts.of(by_class, plan.n_channels)
    with run.watch.stage("assign"):
        store.put("centroids", concepts.centroids, "concept", "channel")
        store.put("concept_class", concepts.classes, "concept")
        run.declare_regions(len(concepts.classes))
        totals = runner.total("assign", "Locating the concepts", worker.assign)
        run.put_importance(mean_or_zero(totals["shares"], sizes[concepts.classes]))
        reference = runner.journal.load(worker.REFERENCE_RECORD)
        for name, axes in _reference_axes(plan).items():
            store.put(f"reference/{name}", reference[name], *axes)

    names = np.array(plan.class_names)
    if not sizes.all():
        never = some_of(names[sizes == 0])
        warnings.append(f"The model never answers {never}, so there is no evidence to show for it.")
    hidden = np.unique(concepts.classes[totals["areas"] == 0])
    if plan.n_slots > 1 and len(hidden):
        warnings.append(
            f"Some evidence for {some_of(names[hidden])} always lies under that for a surer "
            "answer, so it has no outline and cannot be tested. --method eclad can show it."
        )
    if plan.n_classes == 1 and plan.task.form == CLASSES:
        warnings.append(_SINGLE_CLASS)
    is_unclustered = ~np.isin(np.arange(plan.n_classes), list(clustered))
    return {
        "clustering": {"sample_backend": "built-in" if clustered else None},
        "no_local_evidence": names[is_unclustered & (sizes > 0)].tolist(),
        "warnings": warnings,
    }


def _cluster(run: Extraction, are_faint: np.ndarray) -> dict[int, Clusters]:
    """Return the clusters of each class that has local evidence."""
    spans, batches = clustering.spans(run.plan), clustering.class_batches(run.plan)
    run.runner.over(len(spans)).run("sample", "Sampling the regions", clustering.gather)
    records = run.runner.over(len(batches)).each(
        "clusters", "Clustering", clustering.cluster_classes, are_faint
    )
    return {
        k: Clusters(*(record[name][record["class"] == k] for name in Clusters._fields))
        for record in records
        for k in np.unique(record["class"]).tolist()
    }


def _choose_clusters(
    by_class: dict[int, Clusters], images: np.ndarray, strengths: np.ndarray, plan: Plan
) -> tuple[dict[int, Clusters], list[str]]:
    """Merge each class's clusters into its concepts. Also warn if their number is not as asked."""
    wanted = plan.settings.n_concepts
    if not wanted:
        by_class = {k: merge_alike(clusters, images[k]) for k, clusters in by_class.items()}
    limit = wanted or MAX_CONCEPTS
    by_class = merge_down_to(limit, by_class)
    warnings = []
    if left_out := sorted(by_class, key=lambda k: -strengths[k])[limit:]:
        warnings.append(
            f"{len(by_class)} classes have local evidence, and the run may have only {limit} "
            f"concepts. So {some_of(plan.class_names[k] for k in left_out)} got none."
        )
    elif 0 < (count := sum(len(clusters.shares) for clusters in by_class.values())) < wanted:
        warnings.append(f"The distinct regions are enough for {count} concepts, not {wanted}.")
    return {k: clusters for k, clusters in by_class.items() if k not in left_out}, warnings


def _declare_arrays(run: Extraction) -> None:
    plan = run.plan
    regions = {"region": plan.n_slots * MAX_REGIONS}
    slots = {"slot": plan.n_slots} if plan.n_slots > 1 else {}
    run.declare("evidence", "uint8", run.grid)
    run.declare("evidence_peak", "float32", slots)
    run.declare("evidence_class", "int64", slots)
    run.declare("regions/map", "uint8", run.grid)
    for name in ("share", "surprise", "presence"):
        run.declare(f"regions/{name}", "float32", regions)
    run.declare("regions/descriptor", "float32", regions | {"channel": plan.n_channels})
    for name in ("concept", "area"):
        run.declare(f"regions/{name}", "int64", regions)


def _reference_axes(plan: Plan) -> dict[str, tuple[str, ...]]:
    """Return the names of the reference's arrays, each with its dimensions."""
    return {
        f"{name}_{i}": ("reference", f"y_{i}", f"x_{i}", f"channel_{i}")
        for name in ("mean", "spread")
        for i in range(len(plan.layers))
    }


def _locator(run: StoredRun, module: nn.Module, batching: Batching) -> Locator:
    engine, store = Engine(module, run.plan, batching), run.store
    arrays = {name: store.read(f"reference/{name}") for name in _reference_axes(run.plan)}
    reference = engine.upload_reference(arrays)
    concepts = Concepts(store.read("centroids"), store.read("concept_class"))
    painter = Painter(concepts, run.plan.layers, engine.device)

    def locate(pixels: torch.Tensor, _novel_beyond: float) -> Located:
        described = engine.describe(pixels, reference)
        checked = {name: described[name] for name in ("outcomes", "evidence_peak")}
        predicted, found = engine.checked(engine.device.download(checked)), painter.paint(described)
        return Located(predicted, found["labels"], found["pixel_count"], None)

    return locate


METHOD = Method(_prepare, worker.EvidenceWorker, _find_concepts, _locator)
