"""What `consistency` and `fairness` share: their inputs, their store and their pass over images."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._fallbacks import collecting_fallbacks
from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal, joined
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import BlockRunner, Pool, Task
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.models.classes import name_of_output, output_for_label
from eclad_rapids.models.detectors import is_faster_rcnn
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.scores import ScoreOptions
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.inputs import Inputs, open_inputs, select_images
from eclad_rapids.pipeline.output import Output, complete_store, log_warnings
from eclad_rapids.pipeline.provenance import ModelRecord, differences
from eclad_rapids.scores.heads import BoxClassifierHead, ScoreHead
from eclad_rapids.scores.terms import NO_DETECTION
from eclad_rapids.scores.worker import ScoreInputs, ScoreWorker
from eclad_rapids.sources.selection import skipped_warnings
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.transforms import is_same_transform
from eclad_rapids.store.group import Store
from eclad_rapids.tasks.classification import CLASSIFIER


@dataclass(frozen=True)
class ScoredModel:
    """One model to score. Its head has a target for every output."""

    inputs: Inputs
    shared: ScoreInputs


def open_models(options: ScoreOptions, weights: Sequence[StrPath | None]) -> list[ScoredModel]:
    """Open the model with each of the weights. All get the same images, with their digests."""
    models = [_open_model(options, file) for file in weights]
    first = models[0].inputs
    if any(m.inputs.images.preprocessing != first.images.preprocessing for m in models):
        raise InputError("The weights ask for different inputs. Set --size, --mean and --std.")
    # Without --label, --class-map has one use: to confirm that outputs which look like an
    # embedding are class scores.
    if options.label is None and not first.trace.found.ends_like_features:
        warn_if_given(options, "class_map", "without --label")
    first = select_images(
        replace(first, images=_images_of_label(first.images, options.label)), options, pin=True
    )
    return [
        replace(model, inputs=replace(model.inputs, images=first.images, skipped=first.skipped))
        for model in models
    ]


def _open_model(options: ScoreOptions, weights: StrPath | None) -> ScoredModel:
    inputs = open_inputs(options.model, weights, options.data, options)
    n_outputs, class_names = inputs.trace.n_outputs, inputs.card.class_names
    head_class = BoxClassifierHead if is_faster_rcnn(inputs.module) else ScoreHead
    head = head_class(
        task=CLASSIFIER,
        outputs=tuple(range(n_outputs)),
        names=tuple(name_of_output(each, n_outputs, class_names) for each in range(n_outputs)),
        score=options.target,
        location=inputs.trace.logit_location,
    )
    if options.label is None:
        return ScoredModel(inputs, ScoreInputs(head, None))
    label = output_for_label(options.label, n_outputs, class_names, options.outputs_by_class)
    return ScoredModel(inputs, ScoreInputs(head, label))


def _images_of_label(images: Source, label: str | int | None) -> Source:
    """Keep only the images of the class that `--label` names, if the data has such a class."""
    if label is None or str(label) not in images.class_names or len(images.class_names) == 1:
        return images
    chosen = images.classes == images.class_names.index(str(label))
    log.info("Using the class %s only: %d of %d images", label, chosen.sum(), len(chosen))
    return images.subset(np.flatnonzero(chosen).tolist())


def complete_score(
    kind: str,
    options: ScoreOptions,
    output: Output,
    models: Sequence[ScoredModel],
    own_settings: Mapping[str, Any],
    fill: Callable[[Store, Pool], dict[str, Any]],
) -> None:
    """Start a score's store, or do what is left of it, as `complete_store` does."""
    images = models[0].inputs.images
    settings = {"label": options.label, **own_settings}
    settings |= {"steps": options.steps, "target": options.target, "seed": options.seed}
    fingerprints = {"images": _content_fingerprint(images)}
    if (examples := models[0].shared.concept_examples) is not None:
        fingerprints["concept examples"] = _content_fingerprint(examples)
    with collecting_fallbacks(), open_pool(options) as pool:
        attributes = {
            "kind": kind,
            # A round trip through JSON makes these comparable with a store's settings.
            "settings": json.loads(
                json.dumps(settings | images.preprocessing.in_use(), default=int)
            ),
            "models": [asdict(model.inputs.model_record()) for model in models],
            "label_outputs": [model.shared.label for model in models],
            "fingerprints": fingerprints,
            "block_size": min(
                _batch_size(options, images, pool), math.ceil(len(images) / pool.size)
            ),
        }
        changes = partial(_changes, attributes)
        complete_store(output, pool, attributes, changes, lambda store: fill(store, pool))
        log_warnings(output.path)


def _batch_size(options: ScoreOptions, images: Source, pool: Pool) -> int:
    # Gradients reach down to the input here, which takes more memory than extraction does.
    default = default_batch_size(pool.device, math.prod(images.preprocessing.size)) // 2
    return options.batch_size or max(1, default)


def _changes(new: Mapping[str, Any], store: Store) -> list[str]:
    """Name what differs between a store's attributes and the `new` ones."""
    old = store.attributes
    settings = dict(new["settings"])
    outputs = new["label_outputs"]
    if is_same_transform(old["settings"].get("transform"), settings["transform"]):
        settings["transform"] = old["settings"].get("transform")
    found = differences(old["settings"], settings)
    if not found and settings["label"] is not None:
        explained = _explained_outputs(store) or outputs
        if explained != outputs:
            found.append(f"--label meant output {some_of(explained)}, now {some_of(outputs)}")
    if len(old["models"]) != len(new["models"]):
        return [*found, "the number of --weights differs"]
    for before, now in zip(old["models"], new["models"], strict=True):
        if not found:
            found = ModelRecord(**now).changes_from(ModelRecord(**before))
    for name, fingerprint in new["fingerprints"].items():
        if old["fingerprints"][name] != fingerprint:
            found.append(f"the {name} differ")
    return found


def _explained_outputs(store: Store) -> list[int | None] | None:
    """Return the output that `--label` meant for each model, if the store shows it."""
    if "label_outputs" in store.attributes or not store.complete:
        return store.attributes.get("label_outputs")
    return store.read("output").max(axis=1).tolist()  # The first release did not record it.


def _content_fingerprint(images: Source) -> str:
    """Return a fingerprint of images that `with_digests` has read."""
    digests = np.asarray(images.digests).tolist()
    return hashlib.sha256(json.dumps([list(images.names), digests]).encode()).hexdigest()


def run_blocks(
    store: Store,
    pool: Pool,
    options: ScoreOptions,
    model: ScoredModel,
    worker: type[ScoreWorker],
    task: Task,
    position: int = 0,
) -> dict[str, np.ndarray]:
    """Run `task(worker, block, position)` on every block, and join the records.

    `position` is the model's place along the store's `model` axis.
    """
    inputs = model.inputs
    job = Job(
        command=store.kind,
        path=store.path,
        worker=worker,
        model=inputs.model_for(pool),
        images=inputs.images,
        extra=model.shared,
        batch_size=_batch_size(options, inputs.images, pool),
        writes=True,
    )
    size = store.attributes["block_size"]
    journal = Journal.of(store)
    journal.forget_damaged(journal.damaged())

    def has_intact_maps(_stage: str, block: int) -> bool:
        rows = slice(block * size, (block + 1) * size)
        return "maps" not in store or store.is_intact("maps", position, rows)

    with Stopwatch(store).stage("attributions"), pool.session(job) as session:
        runner = BlockRunner(
            session, journal, math.ceil(len(inputs.images) / size), has_intact_maps
        )
        return joined(runner.each(f"model-{position}", "Attributing", task, position))


def _distinct_ends(paths: Sequence[str]) -> list[str]:
    """Return paths without the folders that they share, which a page must not give away."""
    shared = len(os.path.commonprefix([Path(path).parts[:-1] for path in paths]))  # noqa: RUF071
    return [Path(*Path(path).parts[shared:]).as_posix() for path in paths]


def write_predictions(
    store: Store, models: Sequence[ScoredModel], records: Sequence[dict[str, np.ndarray]]
) -> dict[str, Any]:
    """Store what was explained in each image, and return the attributes that go with it."""
    paths = [model.inputs.card.weights or model.inputs.card.name for model in models]
    file_names = [Path(path).name for path in paths]
    titles = file_names if len(set(file_names)) == len(file_names) else _distinct_ends(paths)
    inputs = models[0].inputs
    outputs = np.stack([record["output"] for record in records])
    warnings = [*inputs.warnings, *skipped_warnings(inputs.skipped)]
    for title, row in zip(titles, outputs, strict=True):
        missed = [inputs.images.names[i] for i in np.flatnonzero(row == NO_DETECTION).tolist()]
        if len(missed) == len(row):
            raise InputError(
                f"{title} detects nothing in any of the {len(row)} images, so there is nothing to "
                "score. Check --weights, --label and --size."
            )
        if missed:
            warnings.append(
                f"{title} detects nothing in {len(missed)} of {len(row)} images, which are left "
                f"out: {some_of(missed, 10)}."
            )
    store.put_text("image_name", inputs.images.names, "image")
    store.put("output", outputs, "model", "image")
    store.put("confidence", np.stack([r["confidence"] for r in records]), "model", "image")
    store.put("box", np.stack([r["box"] for r in records]), "model", "image", "corner")
    # Checkpoints may have different numbers of outputs. Each output gets its name from the first
    # checkpoint that has it.
    names = {str(o): name for m in reversed(models) for o, name in enumerate(m.shared.head.names)}
    explained = map(str, np.unique(outputs[outputs != NO_DETECTION]))
    output_names = {output: names[output] for output in explained}
    return {
        "data": {"root": inputs.images.location},
        "model_names": titles,
        "output_names": output_names,
        "warnings": warnings,
    }
