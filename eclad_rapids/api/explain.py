"""`explain`: finding a finished run's concepts in new images."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pandas as pd

from eclad_rapids._progress import track
from eclad_rapids.api.results.explanation import Explanation
from eclad_rapids.backend.device import choose_device, open_device, slices
from eclad_rapids.execution.batching import Batching
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods.base.engine import Located
from eclad_rapids.methods.base.method import method_named
from eclad_rapids.methods.original_inputs import model_of_run
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.extraction import ExplainOptions
from eclad_rapids.pipeline import budget
from eclad_rapids.runs.regions import merge_regions, merge_totals
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import ranking_of
from eclad_rapids.sources.previews import preview_of_levels
from eclad_rapids.sources.source import Decoded, Source, stack_pixels
from eclad_rapids.sources.transforms import transform_of_run


def explain_images(
    run: StoredRun, options: ExplainOptions, images: Source
) -> Iterator[Explanation]:
    """Yield an explanation for each image."""
    store, plan = run.store, run.plan
    if not run.traits.marks_novelty:
        warn_if_given(options, "novel_beyond", f"on a run of --method {plan.settings.method}")
    used = plan.preprocessing
    own = transform_of_run(used, options.transform, is_preprocessed=images.are_model_inputs)
    images = images.prepared_by(used, own)
    module, *_ = model_of_run(run, ModelSource(options.model, options.weights))
    ranking = (
        ranking_of(store.read("relative_importance"))
        if plan.task.has_answers
        else run.summary.ranking
    )
    device_kind = choose_device(options.device)
    batch_size = options.batch_size or budget.default_batch_size(device_kind, plan.n_pixels)
    with closing(open_device(device_kind, plan.settings.precision)) as device:
        locate = method_named(plan.settings.method).locator(
            run, module, Batching(device, batch_size)
        )

        def results() -> Iterator[Explanation]:
            for rows in slices(len(images), min(batch_size, plan.block_size)):
                indices = range(len(images))[rows]
                decoded = list(device.threads.map(images.read, indices))
                pixels = stack_pixels([image.pixels for image in decoded], device)
                located = _merged(locate(pixels, options.novel_beyond), run)
                for i, index in enumerate(indices):
                    name, file = images.names[index], images.alone(index)
                    yield _explanation(run, located, i, name, file, decoded[i], ranking)

        yield from track(results(), "Explaining", len(images))


def _merged(located: Located, run: StoredRun) -> Located:
    """Apply the review's merges to a located batch."""
    if not (merges := run.review.merges):
        return located
    regions = merge_regions(located.regions, merges)
    if run.traits.overlapping:
        counts = np.count_nonzero(regions, axis=(2, 3))
    else:
        counts = merge_totals(located.counts, merges)
    sums = None if located.sums is None else merge_totals(located.sums, merges)
    return Located(located.predicted, regions, counts, sums)


def _explanation(
    run: StoredRun,
    located: Located,
    i: int,
    name: str,
    file: Source | None,
    image: Decoded,
    ranking: np.ndarray,
) -> Explanation:
    """Build the explanation of the `i`th image of a located batch."""
    plan = run.plan
    counts = located.counts[i]
    concepts = pd.RangeIndex(len(counts), name="concept")
    importance = None
    if located.sums is not None:
        means = mean_or_zero(located.sums[i], counts[:, None])
        importance = pd.DataFrame(means, concepts, pd.Index(plan.class_names, name="class"))
    area = pd.Series(counts / plan.n_pixels, concepts, name="area")
    regions = located.regions[i].copy()
    return Explanation(
        name=name,
        predicted=run.answers.answer_text(located.predicted[i]),
        area=area,
        importance=importance,
        _regions=regions,
        _size=image.size,
        _window=image.window,
        _ranking=ranking,
        _marks_novelty=plan.traits.marks_novelty,
        _review=run.review,
        # Reading a file again spares the memory of a picture for each of many images.
        _picture=file if file and image.window.is_known else preview_of_levels(image.pixels),
    )
