"""ECLAD from start to finish: capture, cluster, score."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids._progress import log, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import slices
from eclad_rapids.clustering.kmeans import moved_to_means
from eclad_rapids.execution.batching import Batching
from eclad_rapids.execution.journal import Record
from eclad_rapids.execution.pools import BlockRunner
from eclad_rapids.lads import importance
from eclad_rapids.methods.base.engine import matrices_for
from eclad_rapids.methods.base.method import Extraction, Locator, Method
from eclad_rapids.methods.eclad import worker
from eclad_rapids.methods.eclad.engine import Concepts
from eclad_rapids.methods.eclad.first_centroids import fit_sample
from eclad_rapids.methods.eclad.novelty import Explainer, measure_radii
from eclad_rapids.models.behaviour import layers_to_choose_from
from eclad_rapids.models.layer_choice import choose_layers
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.network import Network
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.dense import layer_array_name, write_matrices
from eclad_rapids.store.group import Store
from eclad_rapids.tasks.logit_location import CLASSES

_SETTLED = 0.005  # the share of labels moving in a pass below which the passes stop
_MINIBATCHES_PER_RECORD = 32
# One concept's forward-mode pass costs about as much as this many classes' backward passes.
# They were measured as 2.4 and 0.85 forward passes.
_FORWARD_MODE_COST = 2
_SINGLE_CLASS = (
    "With a single class there is nothing to contrast it with, so a concept's contrastive "
    "sensitivity is simply its mean sensitivity."
)


def _prepare(
    inputs: Inputs, settings: Settings, names: Sequence[str] | None
) -> tuple[tuple[Layer, ...], str]:
    """Choose the layers to tap, and the way to score."""
    layers = choose_layers(inputs.module, layers_to_choose_from(inputs.trace, names), names)
    return layers, _choose_scoring(inputs, settings, layers)


def _choose_scoring(inputs: Inputs, settings: Settings, layers: tuple[Layer, ...]) -> str:
    """Choose "forward" or "backward" scoring, by the settings, the cost and the model."""
    if not inputs.task.has_answers:
        return "none"
    n_targets = len(inputs.task.targets or inputs.class_outputs)
    # A segmenter or a detector needs a backward pass only for the classes that a batch holds.
    many_classes = (
        n_targets > _FORWARD_MODE_COST * settings.n_concepts and not inputs.task.is_spatial
    )
    if settings.scoring == "backward" or (settings.scoring == "auto" and not many_classes):
        return "backward"
    device = next((value.device for value in inputs.module.parameters()), torch.device("cpu"))
    size = inputs.images.preprocessing.size
    head = inputs.task.head(
        inputs.task, inputs.class_outputs, inputs.trace.logit_location, size, settings.target
    )
    network = Network(
        copy.deepcopy(inputs.module), layers, head, inputs.images.preprocessing, device
    )
    if (obstacle := network.forward_mode_obstacle()) is not None:
        report_fallback(
            "model",
            f"This model has no forward-mode rule ({obstacle}), so scoring takes a backward pass "
            f"for each of the {len(inputs.class_outputs)} classes.",
        )
        return "backward"
    log.info("Scoring in forward mode, which stores no gradients")
    return "forward"


def _declare_arrays(run: Extraction) -> None:
    store, plan = run.store, run.plan
    images, block = {"image": plan.n_images}, plan.block_size
    classes = {"class": plan.n_classes}
    targets = {"target": plan.n_targets} if plan.task.targets else classes
    run.declare_regions(plan.settings.n_concepts)
    run.declare("sensitivity_sum", plan.dtype, {"concept": plan.settings.n_concepts} | classes)
    write_matrices(store, matrices_for(plan))
    for position, layer in enumerate(plan.layers):
        axes = (f"{axis}_{position}" for axis in ("y", "x", "channel"))
        native = dict(zip(axes, layer.shape, strict=True))
        # Compressing these costs more time than running the network, and saves little.
        if plan.stores_lads:
            name = layer_array_name("lads", layer.name)
            store.declare(name, images | native, plan.dtype, [block], compress=False)
        if plan.stores_gradients:
            name = layer_array_name("gradients", layer.name)
            store.declare(name, images | targets | native, plan.dtype, [block, 1], compress=False)


def _find_concepts(run: Extraction) -> dict[str, Any]:
    plan, store, runner, watch = run.plan, run.store, run.runner, run.watch
    _declare_arrays(run)
    run.capture(worker.capture, worker.redraw)
    with watch.stage("fit"):
        fitted = runner.journal.once("fit", lambda: fit_sample(runner, run.pool, plan))
    concepts = Concepts(fitted["centroids"], fitted["scale"])
    moved: list[float] = []
    with watch.stage("passes"):
        if plan.settings.clusterer == "minibatch":
            concepts = _minibatch(runner, plan, concepts)
        else:
            log.info("Clustered the sample with %s", fitted["backend"])
            if not plan.settings.focus:  # Passes would weigh every pixel alike again.
                concepts, moved = _exact_passes(runner, plan, concepts)
    with watch.stage("radii"):
        store.put("concept_radius", measure_radii(runner, plan, concepts), "concept")
    with watch.stage("score"):
        totals = runner.total("score", "Scoring the concepts", worker.score, concepts)
        _write_results(store, plan, concepts, totals)
    clustering = {"sample_backend": str(fitted["backend"]), "labels_moved": moved}
    warnings = [_SINGLE_CLASS] if plan.n_classes == 1 and plan.task.form == CLASSES else []
    return {"clustering": clustering, "warnings": warnings}


def _exact_passes(
    runner: BlockRunner, plan: Plan, concepts: Concepts
) -> tuple[Concepts, list[float]]:
    """Refine the concepts by Lloyd's algorithm over every pixel.

    Also return the share of labels that moved in each pass, from the second on.
    """
    earlier = None
    moved = []
    for number in range(1, plan.settings.max_passes + 1):
        stage, title = f"pass-{number}", f"Refining, pass {number}"
        totals = runner.total(stage, title, worker.lloyd_pass, number, concepts, earlier)
        centroids = moved_to_means(concepts.centroids, totals["sums"], totals["counts"])
        earlier = concepts
        concepts = Concepts(centroids, concepts.scale)
        if number > 1:
            moved.append(float(totals["moved"] / totals["counts"].sum()))
            if moved[-1] < _SETTLED:
                break
    return concepts, moved


def _minibatch(runner: BlockRunner, plan: Plan, concepts: Concepts) -> Concepts:
    """Refine the concepts by one sweep of mini-batch k-means over the shuffled images.

    Each step needs the one before it, so this runs on a single worker.
    """
    rng = random_generator(plan.settings.seed, Stream.MINIBATCH_ORDER)
    order = rng.permutation(plan.n_images).tolist()
    parts = slices(len(order), _MINIBATCHES_PER_RECORD * worker.IMAGES_PER_MINIBATCH)
    seen = np.zeros(len(concepts.centroids), int)
    for part in track(parts, "Mini-batches", len(parts)):
        steps = partial(runner.session.call, worker.minibatch_steps, order[part], concepts, seen)
        record = runner.journal.once(f"minibatch-{part.start}", steps)
        concepts, seen = Concepts(record["centroids"], concepts.scale), record["seen"]
    return concepts


def _write_results(store: Store, plan: Plan, concepts: Concepts, record: Record) -> None:
    totals = importance.ClassTotals(*(record[name] for name in importance.ClassTotals._fields))
    contrastive = importance.contrastive_sensitivity(totals, record["all_pixels"])
    n_rivals = plan.head.n_rivals
    store.put("centroids", concepts.centroids, "concept", "channel")
    store.put("channel_scale", concepts.scale, "channel")
    store.put("relative_importance", importance.relative_importance(contrastive), "concept")
    for name, values in {
        "contrastive_sensitivity": contrastive,
        "mean_sensitivity": importance.mean_or_zero(totals.own, totals.pixels),
        "mean_rival_sensitivity": importance.mean_or_zero(totals.rivals, totals.pixels * n_rivals),
    }.items():
        store.put(name, values, "concept", "class")


def _locator(run: StoredRun, module: nn.Module, batching: Batching) -> Locator:
    engine, store = Explainer(module, run.plan, batching), run.store
    concepts = Concepts(store.read("centroids"), store.read("channel_scale"))
    radii = store.read("concept_radius").astype(float).clip(np.finfo(float).tiny)
    return lambda pixels, novel_beyond: engine.locate(pixels, concepts, novel_beyond * radii)


METHOD = Method(_prepare, worker.EcladWorker, _find_concepts, _locator)
