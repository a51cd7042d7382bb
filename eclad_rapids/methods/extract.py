"""From a model and images to a finished store of concepts."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from eclad_rapids._fallbacks import Fallback, collecting_fallbacks
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.kept_images import KeptImages
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import BlockRunner, InProcess, Pool
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.methods.base.examples import write_examples
from eclad_rapids.methods.base.method import Extraction, method_named
from eclad_rapids.methods.base.worker import find_twins
from eclad_rapids.methods.survey import surveyed
from eclad_rapids.models.behaviour import coverage_warnings
from eclad_rapids.models.centres import are_off_the_tiling, receptive_centres
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.moved_patch import layers_in_place
from eclad_rapids.models.no_model import NoModel
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.options.extraction import RunOptions
from eclad_rapids.options.shared import layer_names
from eclad_rapids.pipeline import budget
from eclad_rapids.pipeline.budget import report_missing_tf32, with_precision_of
from eclad_rapids.pipeline.changes import run_changes
from eclad_rapids.pipeline.data_inputs import open_data
from eclad_rapids.pipeline.inputs import Inputs, open_inputs, select_images
from eclad_rapids.pipeline.output import Output, complete_store, log_warnings, store_path
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.provenance import boxes_fingerprint, data_fingerprint
from eclad_rapids.pipeline.resume import (
    has_intact_chunks,
    label_arrays,
    listing_of,
    prepare_to_resume,
)
from eclad_rapids.pipeline.settings import Settings, require_task, settings_for
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.runs.boxes import write_boxes
from eclad_rapids.runs.schema import CLASS_MEANS, plan_attributes, read_plan
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.datasets import ListedLabelError, StoredLabelsDifferError
from eclad_rapids.sources.device_decoding import require_device_decoding
from eclad_rapids.sources.selection import skipped_warnings
from eclad_rapids.sources.source import Source
from eclad_rapids.store.columns import write_columns
from eclad_rapids.store.group import CONCEPT_TESTS, CONCEPTS, Store

_TWELVE_BIT_WHITE = 16  # the level, out of 255, of 12-bit white that is read as 16-bit data


@contextmanager
def extraction(
    options: RunOptions, *, for_audit: bool = False, masks: CheckOptions | None = None
) -> Iterator[tuple[Path, Inputs, Pool]]:
    """Extract, and yield the run's path with its inputs and workers while those are still open.

    `for_audit` leaves the inputs fit for one: a worker rearranges only a copy of the module, and
    the images that experiments draw first stay on the device. `masks` are the audit's options.
    """
    settings = settings_for(options)
    output = Output(store_path(options.out, options.data), options.overwrite)
    stack = ExitStack()
    # Workers start only once they are needed, so that a mistake in the plan shows first.
    pool = cache(lambda: stack.enter_context(open_pool(options)))

    def attempt(output: Output, *, use_listed_labels: bool) -> Inputs:
        if isinstance(options.model, NoModel):
            inputs = open_data(options, use_listed_labels=use_listed_labels)
        else:
            given = options.model, options.weights, options.data, options
            inputs = open_inputs(
                *given, asked=options, masks=masks, use_listed_labels=use_listed_labels
            )
        require_task(settings, inputs.task)
        inputs = select_images(inputs, options)
        inputs = surveyed(inputs, output, pool, options.seed, options.batch_size)
        plan = _plan(inputs, settings, layer_names(options.layers))
        if for_audit and settings.jpeg_decoder == "host":  # An audit's pixels are Pillow's.
            inputs = replace(inputs, kept=KeptImages())
        own = replace(inputs, module=copy.deepcopy(inputs.module)) if for_audit else inputs
        complete_run(output, plan, own, pool(), options.batch_size, options.cache_size, fallbacks)
        return inputs

    with stack:
        with collecting_fallbacks() as fallbacks:
            try:
                inputs = attempt(output, use_listed_labels=True)
            except ListedLabelError as error:
                log.warning(
                    "%s Starting again, with the labels of the items themselves.", error.cause
                )
                # A store that the first attempt began holds wrong labels, so it is overwritten.
                # There is none if --skip-unreadable read the items first, or it was already there.
                is_begun = not (
                    options.skip_unreadable or isinstance(error, StoredLabelsDifferError)
                )
                again = output._replace(overwrite=output.overwrite or is_begun)
                inputs = attempt(again, use_listed_labels=False)
            log_warnings(output.path)
        yield output.path.absolute(), inputs, pool()


def complete_run(
    output: Output,
    plan: Plan,
    inputs: Inputs,
    pool: Pool,
    batch_size: int | None,
    cache_size: float | None = None,
    fallbacks: Sequence[Fallback] = (),
) -> None:
    """Start the run, or do what is left of it.

    `fallbacks` are the ones that were taken while the run was planned.
    """
    asked, model = plan.settings, inputs.model_record()
    plan = budget.with_descriptors_for(pool, with_precision_of(pool, plan))
    plan = replace(plan, block_size=budget.block_size(plan, pool, batch_size))
    attributes = {"kind": CONCEPTS, "model": asdict(model), "listing": listing_of(inputs.images)}

    def changes(store: Store) -> list[str]:
        return run_changes(store, read_plan(store), plan, model, inputs.images, asked)

    def fill(store: Store) -> dict[str, Any]:
        if plan.task.class_means is not None and read_plan(store).task.class_means is None:
            store.put(CLASS_MEANS, plan.task.class_means, "class", "feature")
        # A resumed run keeps its own plan, and so its blocks, whatever hardware it finds.
        stored = prepare_to_resume(store, read_plan(store), inputs.images)
        budget.check_fit(stored, pool, store, inputs.images, cache_size)
        report_missing_tf32(asked.precision, stored, pool)
        job = Job(
            command="extract",
            path=store.path,
            worker=method_named(stored.settings.method).worker,
            model=inputs.model_for(pool),
            images=inputs.images,
            extra=cache_size,
            kept=inputs.kept if isinstance(pool, InProcess) else None,
            batch_size=batch_size or budget.default_batch_size(pool.device, stored.n_pixels),
            precision=stored.settings.precision,
            writes=True,
        )
        return _run_stages(store, stored, inputs, pool, job)

    complete_store(output, pool, attributes | plan_attributes(plan), changes, fill, fallbacks)


def _plan(inputs: Inputs, settings: Settings, names: Sequence[str] | None) -> Plan:
    """Plan a run. The block size is a placeholder, which `complete_run` replaces."""
    layers, scoring = method_named(settings.method).prepare(inputs, settings, names)
    if settings.precision == "bf16" and input_dtype(inputs.module) == torch.float64:
        raise InputError("--precision bf16 cannot apply to a float64 model. Call .float() on it.")
    if settings.jpeg_decoder == "device":
        require_device_decoding(inputs.images)
    if inputs.task.has_model:
        log.info("Layers: %s", ", ".join(layer.name for layer in layers))
    preprocessing = inputs.images.preprocessing
    is_centred = settings.focus or traits_of(settings.method).has_evidence_maps
    centres = receptive_centres(inputs.module, preprocessing, layers)
    is_centred = is_centred or are_off_the_tiling(preprocessing.size, layers, centres)
    layers = layers_in_place(inputs.module, preprocessing, layers, centres if is_centred else None)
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
        task=inputs.task,
        centres=centres if is_centred else None,
    )


def _lay_out(run: Extraction, images: Source) -> None:
    """Write the list of images, and declare the arrays that every method's capture fills."""
    store, plan = run.store, run.plan
    store.put_text("image_name", images.names, "image")
    for name, labels in label_arrays(plan, images).items():
        store.put(name, labels, *("image", "target")[: labels.ndim])
    write_columns(store, images.manifest_columns())
    run.declare("image_digest", "uint64")
    run.declare("image_size", "int64", {"axis": 2})
    run.declare("image_window", "float64", {"edge": 4})
    for name, (axes, dtype) in plan.task.answers_in(store, plan).layouts().items():
        run.declare(name, dtype, axes)


def _run_stages(store: Store, plan: Plan, inputs: Inputs, pool: Pool, job: Job) -> dict[str, Any]:
    """Fill the store's arrays, and return the attributes that go with them."""
    images, watch = inputs.images, Stopwatch(store)
    with pool.session(job) as session:
        is_intact = partial(has_intact_chunks, store, plan)
        runner = BlockRunner(session, Journal.of(store), plan.n_blocks, is_intact)
        stages = Extraction(plan, store, pool, runner, watch)
        _lay_out(stages, images)
        details = method_named(plan.settings.method).find_concepts(stages)
        with watch.stage("twins"):
            groups, details["are_too_alike"], brightness = session.call(find_twins)
            store.put("twin_group", groups, "image")
            store.put("image_brightness", brightness, "image")
    if plan.task.has_boxes and images.annotations is not None:
        with watch.stage("boxes"):
            write_boxes(StoredRun(store), images.annotations)
    with watch.stage("examples"):
        write_examples(run := StoredRun(store), images)
    data = {
        "root": images.location,
        "fingerprint": data_fingerprint(store),
        "targets": list(inputs.targets),
        "skipped": list(inputs.skipped),
    }
    if images.annotations is not None:
        data |= {"annotations": str(images.annotations.path), "boxes": boxes_fingerprint(images)}
    run.answers.finish()
    warnings = [each.text for each in run.answers.shortfalls(inputs.trace.n_outputs)]
    warnings += run.answers.unexplained()
    warnings += _run_warnings(store, plan, inputs) + details.pop("warnings", [])
    return details | {
        "data": data,
        "warnings": warnings,
        "assumed": inputs.assumed,
        CONCEPT_TESTS: None,
    }


def _run_warnings(store: Store, plan: Plan, inputs: Inputs) -> list[str]:
    """Collect the warnings about a run's inputs and concepts, once those are in the store."""
    found = list(inputs.warnings)
    found += coverage_warnings(inputs.trace, plan.layers)
    importance = store.read("relative_importance")
    if not len(importance) and plan.task.has_model:
        found.append(
            "No concept was found. The model may be untrained, or may go by something that is "
            "spread over the whole image, which --method eclad can show."
        )
    elif not importance.any() and plan.task.has_answers:
        found.append("No concept has any effect on the output. Check the model and --layers.")
    if store.read("examples/pixels").max() <= _TWELVE_BIT_WHITE:
        found.append(
            "The images are nearly black. For 12-bit data in 16-bit files, add "
            "--intensity-range 0,4095, unless the model was trained on them like this."
        )
    return found + skipped_warnings(inputs.skipped)
