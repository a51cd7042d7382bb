"""Label-free fairness: whether a model leans to one concept over another, by relative TCAV."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.pools import Pool
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.scores import FairnessOptions
from eclad_rapids.options.shared import layer_names
from eclad_rapids.pipeline.output import Output, store_path
from eclad_rapids.scores import relative_tcav
from eclad_rapids.scores.base import (
    ScoredModel,
    complete_score,
    open_models,
    run_blocks,
    write_predictions,
)
from eclad_rapids.scores.projections import FairnessWorker, fairness_layers, project_block
from eclad_rapids.scores.terms import NO_DETECTION
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.selection import at_most_per_class, with_digests
from eclad_rapids.sources.source import Source
from eclad_rapids.store.group import Store

_MAX_CONCEPTS = 20
_MAX_EXAMPLES = 100  # per concept
_MIN_IMAGES_PER_LABEL = 5
_PICTURES_PER_CONCEPT = 4


def score_fairness(options: FairnessOptions) -> Path:
    """Start or resume the score's store, and return its path."""
    output = Output(store_path(options.out, options.data, "-fairness"), options.overwrite)
    if options.attribution == "gradient":
        warn_if_given(options, "steps", "with --attribution gradient")
    examples = _concept_examples(Path(options.concepts), options.seed)
    (model,) = open_models(options, [options.weights])
    inputs = model.inputs
    layers = fairness_layers(inputs.module, inputs.trace.layers, layer_names(options.layers))
    settings = {"layers": [layer.name for layer in layers], "attribution": options.attribution}
    log.info("Layers: %s", ", ".join(settings["layers"]))
    examples, _ = with_digests(
        examples.prepared_by(inputs.images.preprocessing, inputs.images.transform)
    )
    model = replace(model, shared=model.shared._replace(concept_examples=examples, layers=layers))

    def fill(store: Store, pool: Pool) -> dict[str, Any]:
        record = run_blocks(store, pool, options, model, FairnessWorker, project_block)
        return _write_scores(store, model, examples, record)

    complete_score("fairness", options, output, [model], settings, fill)
    return output.path


def _concept_examples(folder: Path, seed: int) -> Source:
    """Find and check the concepts' example images, keeping at most `_MAX_EXAMPLES` of each."""
    examples = open_source(folder, kind="concept")
    names = examples.class_names
    sizes = np.bincount(examples.classes)
    if not 2 <= len(names) <= _MAX_CONCEPTS:
        raise InputError(f"{folder} must hold 2 to {_MAX_CONCEPTS} concepts, not {len(names)}.")
    few = [
        f"{name} has {n}"
        for name, n in zip(names, sizes, strict=True)
        if n < relative_tcav.MIN_EXAMPLES
    ]
    if few:
        raise InputError(
            f"Too few concept examples: {some_of(few)}. A CAV cannot be tested with under "
            f"{relative_tcav.MIN_EXAMPLES}. Give 20 or more of each."
        )
    if sizes.max() > _MAX_EXAMPLES:
        log.info("Using a seeded draw of %d examples per concept", _MAX_EXAMPLES)
    return examples.subset(at_most_per_class(examples.classes, _MAX_EXAMPLES, seed))


def _write_scores(
    store: Store, model: ScoredModel, examples: Source, record: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Write the products and the report's pictures, and return the tables as attributes."""
    details = write_predictions(store, [model], [record])
    settings, labels = store.attributes["settings"], model.shared.head.names
    channels = [layer.channels for layer in model.shared.layers]
    store.put("products", record["products"], "image", "layer", "view", "example")
    store.put("shifted", record["shifted"], "image", "layer", "concept")
    store.put("gram", record["gram"], "layer", "view", "example", "other_example")
    store.put("example_concept", examples.classes, "example")
    pictured = at_most_per_class(examples.classes, _PICTURES_PER_CONCEPT, settings["seed"])
    store.put("examples/concept", examples.classes[pictured], "picture")
    pixels = np.stack([preview(examples, image) for image in pictured])
    store.put("examples/pixels", pixels, "picture", "y", "x", "colour")

    # Two labels often lean opposite ways, so they are never pooled.
    sizes = pd.Series(record["output"]).loc[lambda outputs: outputs != NO_DETECTION].value_counts()
    # The commonest label is scored however few images it has.
    few = sizes.index[(sizes < _MIN_IMAGES_PER_LABEL) & (sizes < sizes.max())]
    if len(few):
        details["warnings"].append(
            f"Labels with under {_MIN_IMAGES_PER_LABEL} images get no score: "
            f"{some_of(labels[output] for output in few)}. --label scores one on all "
            "images."
        )
    trained = relative_tcav.train_pairs(record["gram"], examples.classes, settings["seed"])
    small = [_thumbnail(preview(examples, image)) for image in range(len(examples))]
    are_different = relative_tcav.differ_in_pixels(
        np.stack(small), examples.classes, settings["seed"]
    )
    # Of two outputs, one leans exactly as the other does not.
    unscored = [labels[output] for output in few if len(labels) > 2]
    names = examples.class_names
    pairs, layers = [], []
    for output, count in sizes.drop(few).items():
        products, shifted = (record[n][record["output"] == output] for n in ("products", "shifted"))
        for pair, differ in zip(trained, are_different, strict=True):
            overall, per_layer = relative_tcav.score_pair(
                pair, products, shifted, names, channels, settings["seed"]
            )
            key = {"label": labels[output], "a": names[pair.a], "b": names[pair.b]}
            pairs.append(key | overall | {"images": count, "pixels_differ": differ})
            layers += [
                key | {"layer": layer} | row
                for layer, row in zip(settings["layers"], per_layer, strict=True)
            ]
    return details | {
        "concept_names": names,
        "pairs": pairs,
        "layers": layers,
        "unscored": unscored,
    }


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((4, 4), Image.Resampling.BOX))
