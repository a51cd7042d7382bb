"""Label-free fairness: whether a model leans to one concept over another, by relative TCAV."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, require_choice, some_of
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.images.manifests import find_files
from eclad_rapids.images.previews import preview
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.transforms import Transform
from eclad_rapids.pipeline.inputs import DataOptions, source_for
from eclad_rapids.pipeline.output import default_out
from eclad_rapids.pipeline.score_setup import Setup, check_options, claimed, pinned, set_up
from eclad_rapids.scores import relative_tcav
from eclad_rapids.scores.projections import (
    LAYER_ATTRIBUTIONS,
    FairnessWorker,
    fairness_layers,
    project_block,
)
from eclad_rapids.scores.results import MetricResult, batch_and_block, run_blocks, write_focus
from eclad_rapids.store.claim import seal
from eclad_rapids.store.group import Store

_MAX_CONCEPTS, _MAX_EXAMPLES = 20, 100
_FEW_IMAGES = 5
_PICTURED = 4


class Fairness(MetricResult):
    """The result of `fairness`. A score above 0.5 leans to `a`, and TCAV(b − a) is 1 less it."""

    kind = "fairness"

    @property
    def pairs(self) -> pd.DataFrame:
        """Per explained `label` and pair of concepts `a`, `b`: the mean over the layers.

        Besides `score` and `verdict` there are its `spread` over resampled CAVs, an interval from
        `low` to `high`, the CAVs' held-out `accuracy`, the cosine of CAV and attribution as
        `strength`, and the `lean` that `--fail-beyond` looks at.
        """
        return pd.DataFrame(self.attributes["pairs"])

    @property
    def layers(self) -> pd.DataFrame:
        """The same for each `layer`."""
        return pd.DataFrame(self.attributes["layers"])

    @property
    def images(self) -> pd.DataFrame:
        """Per image: the explained `label` and its `confidence`."""
        return self._focus().drop(columns="model")


def fairness(
    model: nn.Module | str | None,
    data: Any,
    concepts: StrPath,
    *,
    out: StrPath | None = None,
    weights: StrPath | None = None,
    label: str | int | None = None,
    layers: Sequence[str] | str | None = None,
    attribution: str = "gradient",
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
) -> Fairness:
    """Score whether a classifier or a Faster R-CNN leans to one concept over another.

    `concepts` is a folder with one subfolder of examples per concept, or a manifest. The arguments
    are the options of `eclad fairness`, which docs/metrics.md describes.
    """
    path = default_out(data, "-fairness") if out is None else Path(out)
    options = DataOptions.among(locals()).continuing(path, overwrite=overwrite)
    check_options(target, steps, options, batch_size)
    require_choice("--attribution", attribution, LAYER_ATTRIBUTIONS)
    examples = _concept_examples(Path(concepts), seed)
    setup = set_up(source_for(model, weights, path, overwrite=overwrite), data, options, label)
    examples = examples.prepared_by(setup.images.preprocessing, setup.images.transform)
    names = layers.split(",") if isinstance(layers, str) else layers
    tapped = fairness_layers(setup.module, setup.trace.layers, names)
    names = [layer.name for layer in tapped]
    log.info("Layers: %s", ", ".join(names))
    settings = {"label": label, "layers": names, "attribution": attribution}
    settings |= {"steps": steps, "target": target, "seed": seed}
    setup, examples = replace(setup, images=pinned(setup.images)), pinned(examples)
    sets = {"images": setup.images, "concept examples": examples}
    with open_pool(device, workers, scheduler) as pool:
        batch_size, block = batch_and_block(setup.images, pool, batch_size)
        with claimed(
            path, Fairness.kind, [setup], settings, sets, block, overwrite=overwrite
        ) as store:
            if not store.complete:
                with Stopwatch(store).stage("attributions"):
                    record = run_blocks(
                        store,
                        pool,
                        setup,
                        batch_size,
                        FairnessWorker,
                        project_block,
                        0,
                        (examples, tapped),
                    )
                _conclude(store, setup, examples, record, [layer.channels for layer in tapped])
    return Fairness(path)._announced()


def _concept_examples(folder: Path, seed: int) -> ImageSource:
    examples = find_files(folder, None, kind="concept")
    names, sizes = examples.class_names, np.bincount(examples.classes)
    if not 2 <= len(names) <= _MAX_CONCEPTS:
        raise InputError(f"{folder} must hold 2 to {_MAX_CONCEPTS} concepts, not {len(names)}.")
    if few := [
        f"{name} has {n}"
        for name, n in zip(names, sizes, strict=True)
        if n < relative_tcav.MIN_EXAMPLES
    ]:
        raise InputError(
            f"Too few concept examples: {some_of(few)}. A CAV cannot be tested with under "
            f"{relative_tcav.MIN_EXAMPLES}. Give 20 or more of each."
        )
    if sizes.max() > _MAX_EXAMPLES:
        log.info("Using a seeded draw of %d examples per concept", _MAX_EXAMPLES)
    return examples.subset(at_most_per_class(examples.classes, _MAX_EXAMPLES, seed))


def _conclude(
    store: Store,
    setup: Setup,
    examples: ImageSource,
    record: dict[str, np.ndarray],
    channels: list[int],
) -> None:
    details, settings = write_focus(store, [setup], [record]), store.attributes["settings"]
    store.put("products", record["products"], "image", "layer", "view", "example")
    store.put("gram", record["gram"], "layer", "view", "example", "other_example")
    store.put("example_concept", examples.classes, "example")
    pictured = at_most_per_class(examples.classes, _PICTURED, settings["seed"])
    store.put("examples/concept", examples.classes[pictured], "picture")
    pixels = np.stack([preview(examples, image) for image in pictured])
    store.put("examples/pixels", pixels, "picture", "y", "x", "colour")

    # Two labels often lean opposite ways, so they are never pooled.
    sizes = pd.Series(record["output"]).loc[lambda outputs: outputs >= 0].value_counts()
    if len(few := sizes.index[(sizes < _FEW_IMAGES) & (sizes < sizes.max())]):
        details["warnings"].append(
            f"Labels with under {_FEW_IMAGES} images get no score: "
            f"{some_of(map(setup.output_name, few))}. --label scores one on all images."
        )
    trained, names = (
        relative_tcav.train_pairs(record["gram"], examples.classes, settings["seed"]),
        examples.class_names,
    )
    pairs, layers = [], []
    for output, count in sizes.drop(few).items():
        for pair in trained:
            products = record["products"][record["output"] == output]
            overall, per_layer = relative_tcav.judge(
                pair, products, names, channels, settings["seed"]
            )
            key = {"label": setup.output_name(output), "a": names[pair.a], "b": names[pair.b]}
            pairs.append(key | overall | {"images": count})
            layers += [
                key | {"layer": n} | row
                for n, row in zip(settings["layers"], per_layer, strict=True)
            ]
    seal(store, **details, concept_names=names, pairs=pairs, layers=layers)
