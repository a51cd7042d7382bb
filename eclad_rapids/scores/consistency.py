"""Attribution consistency: how well five attribution methods agree about a model."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.filesize import decimal
from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.images.previews import preview
from eclad_rapids.images.transforms import Transform
from eclad_rapids.pipeline.inputs import DataOptions, is_path, source_for
from eclad_rapids.pipeline.output import default_out
from eclad_rapids.pipeline.score_setup import Setup, check_options, claimed, pinned, set_up
from eclad_rapids.scores.attributions import ATTRIBUTIONS, compare_block, mean_over_pairs
from eclad_rapids.scores.results import MetricResult, batch_and_block, run_blocks, write_focus
from eclad_rapids.scores.worker import MetricWorker
from eclad_rapids.store import dense
from eclad_rapids.store.claim import seal
from eclad_rapids.store.group import Store

_RESAMPLES = 2000
_SHOWN = 4  # images in the report, of those around the median and of the least consistent


class Consistency(MetricResult):
    """The result of `consistency`. `score`, `baseline` and `matrix` are the first model's."""

    kind = "consistency"

    @property
    def models(self) -> pd.DataFrame:
        """Per model: the `score` with its 95% bootstrap interval from `low` to `high`, the
        shuffled `baseline`, the score `above_baseline`, and how many `images` were scored and
        how many were `without_detection`."""
        return pd.DataFrame(self.attributes["results"])

    @property
    def score(self) -> float:
        return float(self.models["score"][0])

    @property
    def baseline(self) -> float:
        return float(self.models["baseline"][0])

    @property
    def matrix(self) -> pd.DataFrame:
        """The mean cosine of each pair of methods."""
        return pd.DataFrame(np.nanmean(self.read("cosine")[0], axis=0), ATTRIBUTIONS, ATTRIBUTIONS)

    @property
    def images(self) -> pd.DataFrame:
        """Per model and image: the explained `label`, its `confidence`, `score` and `baseline`."""
        scores = {name: self.read(name).ravel() for name in ("score", "baseline")}
        return self._focus().assign(**scores)

    def maps(self, model: int = 0) -> Any:
        """A lazy (image, method, y, x) dask array. Each map is scaled to a peak of 1."""
        return dense.lazy(self._store, "maps", before=(model,))


def consistency(
    model: nn.Module | str | None,
    data: Any,
    *,
    out: StrPath | None = None,
    weights: StrPath | Sequence[StrPath] | None = None,
    label: str | int | None = None,
    signed: bool = False,
    steps: int = 50,
    target: str = "logit",
    max_per_class: int | None = None,
    class_map: Mapping[str, int] | None = None,
    pattern: str | None = None,
    skip_unreadable: bool = False,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    intensity_range: Sequence[float] | None = None,
    crop: float | None = None,
    interpolation: str | None = None,
    transform: Transform | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> Consistency:
    """Score how well five attribution methods agree, for a classifier or a Faster R-CNN.

    Several `weights` are compared on the same images. The arguments are the options of
    `eclad consistency`, which docs/metrics.md describes.
    """
    path = default_out(data, "-consistency") if out is None else Path(out)
    options = DataOptions.among(locals()).continuing(path, overwrite=overwrite)
    check_options(target, steps, options, batch_size)
    files: Any = [weights] if weights is None or is_path(weights) else weights or [None]
    sources = [source_for(model, file, path, overwrite=overwrite) for file in files]
    setups = [set_up(source, data, options, label) for source in sources]
    images = setups[0].images
    if any(setup.images.preprocessing != images.preprocessing for setup in setups):
        raise InputError("The weights ask for different inputs. Set --size, --mean and --std.")
    settings = {"label": label, "signed": signed, "steps": steps, "target": target, "seed": seed}
    images = pinned(images)
    setups = [replace(setup, images=images) for setup in setups]
    with open_pool(device, workers, scheduler) as pool:
        batch_size, block = batch_and_block(images, pool, batch_size)
        with claimed(
            path, Consistency.kind, setups, settings, {"images": images}, block, overwrite=overwrite
        ) as store:
            if not store.complete:
                _declare_maps(store, setups)
                with Stopwatch(store).stage("attributions"):
                    records = [
                        run_blocks(
                            store, pool, setup, batch_size, MetricWorker, compare_block, position
                        )
                        for position, setup in enumerate(setups)
                    ]
                _conclude(store, setups, records, seed)
    return Consistency(path)._announced()


def _declare_maps(store: Store, setups: Sequence[Setup]) -> None:
    images = setups[0].images
    shape = {"model": len(setups), "image": len(images), "method": len(ATTRIBUTIONS)}
    shape |= dict(zip("yx", images.preprocessing.size, strict=True))
    needed, free = 2 * math.prod(shape.values()), shutil.disk_usage(store.path).free
    log.info("Estimate: %s of disk", decimal(needed))
    if needed > free and needed > free + store.size_on_disk():
        raise InputError(
            f"The maps need {decimal(needed)} of disk, but only {decimal(free)} is free. "
            "Lower --max-per-class, or put --out on a larger disk."
        )
    store.declare("maps", shape, "float16", [1, store.attributes["block_size"]])


def bootstrap_interval(values: np.ndarray, seed: int) -> list[float]:
    rng = np.random.default_rng([seed, 13])
    means = [rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    return np.quantile(means, [0.025, 0.975]).tolist()


def _conclude(
    store: Store, setups: Sequence[Setup], records: Sequence[dict[str, np.ndarray]], seed: int
) -> None:
    cosine, shuffled = (np.stack([r[name] for r in records]) for name in ("cosine", "shuffled"))
    scores, baselines = mean_over_pairs(cosine), mean_over_pairs(shuffled)
    store.put("cosine", cosine, "model", "image", "method", "other_method")
    store.put("score", scores, "model", "image")
    store.put("baseline", baselines, "model", "image")
    details = write_focus(store, setups, records)
    results, shown = [], []
    for title, score, baseline in zip(details["model_names"], scores, baselines, strict=True):
        found = np.flatnonzero(~np.isnan(score))
        low, high = bootstrap_interval(score[found], seed)
        results.append(
            {
                "model": title,
                "score": score[found].mean(),
                "low": low,
                "high": high,
                "baseline": baseline[found].mean(),
                "above_baseline": (score - baseline)[found].mean(),
                "images": len(found),
                "without_detection": len(score) - len(found),
            }
        )
        ranked = found[np.argsort(score[found], kind="stable")].tolist()
        least, others = ranked[:_SHOWN], ranked[_SHOWN:]
        shown.append(
            {"least": least, "typical": others[max(0, (len(others) - _SHOWN) // 2) :][:_SHOWN]}
        )
    pictured = sorted({image for entry in shown for images in entry.values() for image in images})
    store.put("examples/image", np.array(pictured), "picture")
    pixels = np.stack([preview(setups[0].images, image) for image in pictured])
    store.put("examples/pixels", pixels, "picture", "y", "x", "colour")
    details["warnings"] += _warnings(setups[0], cosine)
    seal(store, **details, results=results, shown=shown)


def _warnings(setup: Setup, cosine: np.ndarray) -> list[str]:
    found = []
    if not setup.trace.calls_relu:
        found.append(
            "The model calls no nn.ReLU module, so Deconvolution and Guided Backpropagation equal "
            "the plain gradient and inflate the score. Compare it only with other such models."
        )
    if blank := int((np.diagonal(cosine, axis1=2, axis2=3) == 0).any(axis=2).sum()):
        found.append(f"In {blank} images a method's map is all zero. Its cosines count as 0.")
    return found
