"""`extract`: from a model and images to a finished store."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids._fallbacks import Fallback, as_attribute, collecting_fallbacks, report_fallback
from eclad_rapids._files import StrPath, refuse_url
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import BlockRunner, InProcess, Pool
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.images.datasets import ListedLabelError, OtherLabelsError
from eclad_rapids.images.device_decoding import require_device_decoding
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.images.transforms import Transform
from eclad_rapids.methods.base.examples import write_examples
from eclad_rapids.methods.base.method import Extraction, method_named
from eclad_rapids.methods.base.worker import ExtractionJob
from eclad_rapids.models.centres import receptive_centres
from eclad_rapids.models.loading import ModelSource, input_dtype
from eclad_rapids.pipeline import budget, provenance
from eclad_rapids.pipeline.inputs import DataOptions, Inputs, open_inputs, source_for
from eclad_rapids.pipeline.output import default_out
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.precision import report_missing_tf32, with_precision_of
from eclad_rapids.pipeline.resume import has_intact_chunks, listing_of, prepare_to_resume
from eclad_rapids.pipeline.run_warnings import cautions
from eclad_rapids.pipeline.settings import Settings, usual_concepts
from eclad_rapids.runs.run import Run, open_run
from eclad_rapids.store.claim import claim, seal
from eclad_rapids.store.columns import write_columns
from eclad_rapids.store.group import CONCEPTS, Store


def extract(
    model: nn.Module | str | None,
    data: Any,
    *,
    out: StrPath | None = None,
    weights: StrPath | None = None,
    method: str = "eclad",
    layers: Sequence[str] | str | None = None,
    n_concepts: int | None = None,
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
    upsample: str = "bilinear",
    align_corners: bool = False,
    target: str = "logit",
    standardize: bool = False,
    focus: bool = False,
    clusterer: str = "kmeans",
    max_passes: int = 5,
    descriptors: str = "store",
    scoring: str = "auto",
    precision: str = "auto",
    jpeg_decoder: str = "host",
    retrain: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
    batch_size: int | None = None,
    cache_size: float | None = None,
    overwrite: bool = False,
) -> Run:
    """Find the concepts that a classifier uses, locate them and score their importance.

    `model` is a module, which is left untouched, or a name as for `load_model`. `data` is a folder
    of class folders, a manifest CSV, or a torch Dataset of (image, label) pairs. `transform` turns
    a PIL image into the model's input, in place of the usual preprocessing. `scheduler` may be a
    dask Client. The other arguments are the options of `eclad extract`, which docs/reference.md
    lists. Calling again with the same arguments resumes the run.
    """
    n_concepts = usual_concepts(method) if n_concepts is None else n_concepts
    given = locals()
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
    settings.check()
    require_range("--batch-size", batch_size, 1)
    require_range("--cache-size", cache_size, 0, 10**6)
    path = default_out(data) if out is None else Path(out)
    refuse_url(path)
    options = DataOptions.among(given).continuing(path, overwrite=overwrite)
    source = source_for(model, weights, path, overwrite=overwrite)
    names = layers.split(",") if isinstance(layers, str) else layers

    def attempt(*, use_listed_labels: bool, overwrite: bool) -> None:
        inputs = open_inputs(source, data, options, use_listed_labels=use_listed_labels)
        plan = _plan(inputs, settings, names)
        with open_pool(device, workers, scheduler) as pool:
            complete_run(path, plan, source, inputs, pool, batch_size, cache_size, overwrite, known)

    with collecting_fallbacks() as known:
        try:
            attempt(use_listed_labels=True, overwrite=overwrite)
        except ListedLabelError as error:
            log.warning("%s Starting again, with the labels of the items themselves.", error.cause)
            # What was just begun under wrong labels is of no use. Skipping finds them earlier.
            is_begun = not (skip_unreadable or isinstance(error, OtherLabelsError))
            attempt(use_listed_labels=False, overwrite=overwrite or is_begun)
        run = open_run(path)
        for fallback in run.fallbacks:  # Some may be from an earlier attempt.
            report_fallback(**fallback)
    for caution in run.warnings:
        log.warning("%s", caution)
    return run


def complete_run(
    path: Path,
    plan: Plan,
    source: ModelSource,
    inputs: Inputs,
    pool: Pool,
    batch_size: int | None,
    cache_size: float | None = None,
    overwrite: bool = False,
    fallbacks: Sequence[Fallback] = (),
) -> None:
    """Start the run, or do what is left of it. `fallbacks` are those that planning it took."""
    requested, plan = plan.settings.precision, with_precision_of(pool, plan)
    record = provenance.ModelRecord.of(inputs.module, inputs.card, inputs.trace)
    plan = replace(plan, block_size=budget.block_size(plan, pool, batch_size))
    with claim(
        path,
        {
            "kind": CONCEPTS,
            "model": asdict(record),
            "listing": listing_of(inputs.images),
            **plan.to_attributes(),
        },
        lambda store: provenance.changes(store, plan, record, inputs.images, requested),
        overwrite=overwrite,
    ) as store:
        if store.complete:
            log.info("%s already holds this run", path)
            store.verify(checksums=False)
            seal(store)
        else:
            # A resumed run keeps its blocks, whatever hardware it finds.
            plan = prepare_to_resume(store, inputs.images)
            budget.check_fit(plan, pool, store, inputs.images, cache_size)
            job = ExtractionJob(
                method_named(plan.settings.method).worker,
                source.for_workers(inputs.module, same_process=isinstance(pool, InProcess)),
                plan,
                inputs.images,
                store.path,
                batch_size or budget.default_batch_size(pool.device, plan.n_pixels),
                cache_size,
            )
            journal = Journal.of(store)
            with journal.recording_fallbacks():
                for fallback in tuple(fallbacks):
                    report_fallback(*fallback)
                report_missing_tf32(requested, plan, pool)
                _fill(store, journal, job, pool, inputs)


def _plan(inputs: Inputs, settings: Settings, names: Sequence[str] | None) -> Plan:
    layers, scoring = method_named(settings.method).prepare(inputs, settings, names)
    if settings.precision == "bf16" and input_dtype(inputs.module) == torch.float64:
        raise InputError("--precision bf16 cannot apply to a float64 model. Call .float() on it.")
    if settings.jpeg_decoder == "device":
        require_device_decoding(inputs.images)
    log.info("Layers: %s", ", ".join(layer.name for layer in layers))
    preprocessing = inputs.images.preprocessing
    return Plan(
        settings=settings,
        preprocessing=preprocessing,
        layers=layers,
        class_names=inputs.images.class_names,
        class_outputs=inputs.class_outputs,
        n_images=len(inputs.images),
        dtype=str(input_dtype(inputs.module)).removeprefix("torch."),
        scoring=scoring,
        block_size=1,
        logit_location=inputs.trace.logit_location,
        centres=receptive_centres(inputs.module, preprocessing, layers) if settings.focus else None,
    )


def _lay_out(store: Store, plan: Plan, images: ImageSource) -> None:
    """Write the list of images, and declare the arrays that the capture stage fills."""
    along_images, block = {"image": plan.n_images}, [plan.block_size]
    store.put_text("image_name", images.names, "image")
    store.put("image_class", np.take(plan.class_outputs, images.classes), "image")
    store.declare("predicted_class", along_images, "int64", block)
    if "head" in store.attributes:  # Blocks that the first release finished have no confidence.
        store.declare("confidence", along_images, "float32", block)
    store.declare("image_digest", along_images, "uint64", block)
    store.declare("image_size", along_images | {"axis": 2}, "int64", block)
    store.declare("image_window", along_images | {"edge": 4}, float, block)
    write_columns(store, images)


def _fill(store: Store, journal: Journal, job: ExtractionJob, pool: Pool, inputs: Inputs) -> None:
    plan, images = job.plan, inputs.images
    watch = Stopwatch(store)
    _lay_out(store, plan, images)
    with pool.session(job) as session:
        runner = BlockRunner(
            session, journal, plan.n_blocks, partial(has_intact_chunks, store, plan)
        )
        details = method_named(plan.settings.method).find_concepts(
            Extraction(plan, store, pool, runner, watch)
        )
    with watch.stage("examples"):
        write_examples(store, plan, images)
    data = {
        "root": str(images.root) if isinstance(images, ImageFiles) else None,
        "fingerprint": provenance.data_fingerprint(store),
        "skipped": list(inputs.skipped),
    }
    warnings = cautions(store, plan, inputs) + details.pop("warnings")
    seal(
        store,
        **details,
        data=data,
        hardware={"device": pool.device, "workers": pool.size},
        versions=provenance.package_versions(),
        warnings=warnings,
        fallbacks=as_attribute(journal.fallbacks()),
    )
