"""ACE from start to finish: cut, cluster, test, locate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import Batching
from eclad_rapids.methods.ace import clusters, tcav, worker
from eclad_rapids.methods.base.method import Extraction, Locator, Method
from eclad_rapids.models.layer_choice import choose_one_layer
from eclad_rapids.models.layers import Layer
from eclad_rapids.options.choices import MAX_CONCEPTS
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.runs.stored_run import StoredRun

# The loosest acceptance rule asks for over 20 patches, from over a tenth as many images.
_MIN_PER_CLASS = 3
_MIN_IMAGES = 2 * tcav.MIN_EXAMPLES  # two random sets


def _prepare(
    inputs: Inputs, settings: Settings, names: Sequence[str] | None
) -> tuple[tuple[Layer, ...], str]:
    """Refuse inputs that ACE cannot use, and choose the layer that embeds the patches."""
    images = inputs.images
    sizes = np.bincount(images.classes)
    if sizes.min() < _MIN_PER_CLASS or len(images) < _MIN_IMAGES:
        raise InputError(
            f"Too few images for ACE: {images.class_names[sizes.argmin()]} has {sizes.min()}. Its "
            f"acceptance rules cannot be met with under {_MIN_PER_CLASS} per class or "
            f"{_MIN_IMAGES} in all. Give {worker.DISCOVERY_IMAGES} or more per class."
        )
    if settings.n_concepts * len(sizes) > MAX_CONCEPTS:
        raise InputError(
            f"ACE makes --n-concepts clusters for each of {len(sizes)} classes, and the limit is "
            f"{MAX_CONCEPTS:,} in all. Lower --n-concepts, or run on a part of the classes."
        )
    if names is not None:
        return (choose_one_layer(inputs.module, inputs.trace.layers, names),), "backward"
    if inputs.trace.embedding is None:
        raise InputError(
            "ACE embeds patches where the classifier's first linear layer reads them, and this "
            "model has none after its last spatial map. Name one layer with --layers."
        )
    return (inputs.trace.embedding,), "backward"


def _find_concepts(run: Extraction) -> dict[str, Any]:
    plan, store, runner = run.plan, run.store, run.runner
    run.capture(worker.capture, worker.redraw)
    sizes = np.bincount(plan.class_positions(store.read("image_class")))
    with run.watch.stage("patches"):
        n_images = int(sizes.clip(max=worker.DISCOVERY_IMAGES).sum())
        runner.over(n_images).run(
            worker.PATCH_STAGE, "Embedding patches", worker.cut_discovery_image
        )
    with run.watch.stage("tcav"):
        records = runner.over(plan.n_classes).each(
            "tcav", "Clustering and testing", worker.discover
        )
    centres = np.stack([record.pop("centres") for record in records])
    accepted = pd.concat(
        map(pd.DataFrame, records), keys=range(plan.n_classes), names=["class", None]
    )
    table = _significant(accepted.reset_index("class"), plan)
    concepts = worker.Concepts(centres, table["class"].to_numpy(), table["cluster"].to_numpy(int))
    run.locate(len(table), worker.locate, concepts)
    run.put_importance(2 * table["tcav"].to_numpy() - 1)
    store.put("ace/centres", centres, "class", "cluster", "feature")
    store.put("ace/concept_class", concepts.classes, "concept")
    store.put("ace/concept_cluster", concepts.clusters, "concept")
    for name in ("tcav", "p_value"):
        store.put(f"ace/{name}", table[name].to_numpy(), "concept")
    counts = {
        "clusters": centres[..., 0].size,
        "accepted": len(accepted),
        "significant": len(table),
    }
    return {"ace": counts, "warnings": _warnings(plan, sizes, concepts.classes)}


def _significant(accepted: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """Keep the clusters that pass the t-test, the most important first. They are the concepts."""
    if accepted.empty:
        raise InputError(
            f"Too few images for ACE: no cluster has over {clusters.MIN_PATCHES} patches from "
            f"enough different images. Give {worker.DISCOVERY_IMAGES} or more per class, or lower "
            f"--n-concepts from {plan.settings.n_concepts}."
        )
    table = accepted[accepted["p_value"] < clusters.SIGNIFICANCE]
    if table.empty:
        raise InputError(
            f"None of ACE's {len(accepted)} clusters scores differently from a random concept. "
            "Check that the model is trained, or choose another layer with --layers."
        )
    return table.iloc[np.lexsort((-table["effect"], -(table["tcav"] - 0.5).abs().round(9)))]


def _warnings(plan: Plan, sizes: np.ndarray, concept_classes: np.ndarray) -> list[str]:
    names = np.array(plan.class_names)
    found = []
    if len(few := names[sizes < worker.DISCOVERY_IMAGES]):
        found.append(
            f"ACE's acceptance rules are made for {worker.DISCOVERY_IMAGES} images per class. "
            f"With fewer, as in {some_of(few)}, real concepts may be rejected."
        )
    if len(without := np.delete(names, concept_classes)):
        found.append(f"No cluster of {some_of(without)} passed ACE's rules and its t-test.")
    return found


def _locator(run: StoredRun, module: nn.Module, batching: Batching) -> Locator:
    engine, store = worker.Engine(module, run.plan, batching), run.store
    concepts = worker.Concepts(
        centres=store.read("ace/centres"),
        classes=store.read("ace/concept_class"),
        clusters=store.read("ace/concept_cluster"),
    )
    return lambda pixels, _novel_beyond: engine.locate(pixels, concepts)


METHOD = Method(_prepare, worker.AceWorker, _find_concepts, _locator)
