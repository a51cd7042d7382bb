"""Attribution consistency: how well five attribution methods agree about a model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.execution.pools import Pool
from eclad_rapids.models.tracing import Trace
from eclad_rapids.options.scores import ConsistencyOptions
from eclad_rapids.pipeline.budget import require_disk
from eclad_rapids.pipeline.output import Output, store_path
from eclad_rapids.scores.attributions import ConsistencyWorker, compare_block, mean_over_pairs
from eclad_rapids.scores.base import (
    ScoredModel,
    complete_score,
    open_models,
    run_blocks,
    write_predictions,
)
from eclad_rapids.scores.terms import ATTRIBUTIONS
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.source import Source
from eclad_rapids.store.group import Store

_RESAMPLES = 2000
_SHOWN = 4  # The report shows this many typical images, and as many of the least consistent.


def score_consistency(options: ConsistencyOptions) -> Path:
    """Start or resume the score's store, and return its path."""
    output = Output(store_path(options.out, options.data, "-consistency"), options.overwrite)
    weights: Any = [options.weights] if is_path(options.weights) else options.weights
    models = open_models(options, weights or [None])

    def fill(store: Store, pool: Pool) -> dict[str, Any]:
        _declare_maps(store, models[0].inputs.images, len(models))
        records = [
            run_blocks(store, pool, options, model, ConsistencyWorker, compare_block, position)
            for position, model in enumerate(models)
        ]
        return _write_scores(store, models, records, options.seed)

    complete_score("consistency", options, output, models, {"signed": options.signed}, fill)
    return output.path


def _declare_maps(store: Store, images: Source, n_models: int) -> None:
    """Check that the maps fit on the disk, and declare their array."""
    shape = {"model": n_models, "image": len(images), "method": len(ATTRIBUTIONS)}
    shape |= dict(zip("yx", images.preprocessing.size, strict=True))
    needed = 2 * math.prod(shape.values())  # bytes, in float16
    log.info("Estimate: %s of disk", decimal(needed))
    require_disk(store, needed, "Lower --max-per-class")
    store.declare("maps", shape, "float16", [1, store.attributes["block_size"]])


def bootstrap_interval(values: np.ndarray, seed: int) -> list[float]:
    """Return a 95% bootstrap interval for the mean of `values`."""
    rng = random_generator(seed, Stream.CONSISTENCY_BOOTSTRAP)
    means = [rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    return np.quantile(means, [0.025, 0.975]).tolist()


def _write_scores(
    store: Store, models: Sequence[ScoredModel], records: Sequence[dict[str, np.ndarray]], seed: int
) -> dict[str, Any]:
    """Write the scores and the report's pictures, and return the attributes that go with them."""
    cosine, shuffled = (np.stack([r[name] for r in records]) for name in ("cosine", "shuffled"))
    scores, baselines = mean_over_pairs(cosine), mean_over_pairs(shuffled)
    store.put("cosine", cosine, "model", "image", "method", "other_method")
    store.put("score", scores, "model", "image")
    store.put("baseline", baselines, "model", "image")
    details = write_predictions(store, models, records)
    results, shown = [], []
    for title, score, baseline in zip(details["model_names"], scores, baselines, strict=True):
        scored = np.flatnonzero(~np.isnan(score))
        low, high = bootstrap_interval(score[scored], seed)
        results.append(
            {
                "model": title,
                "score": score[scored].mean(),
                "low": low,
                "high": high,
                "baseline": baseline[scored].mean(),
                "above_baseline": (score - baseline)[scored].mean(),
                "images": len(scored),
                "without_detection": len(score) - len(scored),
            }
        )
        ranked = scored[np.argsort(score[scored], kind="stable")].tolist()
        least, others = ranked[:_SHOWN], ranked[_SHOWN:]
        start = max(0, (len(others) - _SHOWN) // 2)
        shown.append({"least": least, "typical": others[start : start + _SHOWN]})
    pictured = sorted({image for entry in shown for images in entry.values() for image in images})
    store.put("examples/image", np.array(pictured), "picture")
    pixels = np.stack([preview(models[0].inputs.images, image) for image in pictured])
    store.put("examples/pixels", pixels, "picture", "y", "x", "colour")
    details["warnings"] += _warnings(models[0].inputs.trace, cosine)
    return details | {"results": results, "shown": shown}


def _warnings(trace: Trace, cosine: np.ndarray) -> list[str]:
    found = []
    if not trace.calls_relu:
        found.append(
            "The model calls no nn.ReLU module, so Deconvolution and Guided Backpropagation equal "
            "the plain gradient and inflate the score. Compare it only with other such models."
        )
    if blank := int((np.diagonal(cosine, axis1=2, axis2=3) == 0).any(axis=2).sum()):
        found.append(f"In {blank} images a method's map is all zero. Its cosines count as 0.")
    return found
