"""`explain`: finding a finished run's concepts in new images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from eclad_rapids._files import is_path
from eclad_rapids._progress import log, track
from eclad_rapids.backend.device import choose_device, open_device, slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.batching import Batching
from eclad_rapids.images.decoding import read_picture
from eclad_rapids.images.folders import list_images
from eclad_rapids.images.manifests import find_files, is_manifest
from eclad_rapids.images.model_input import Prepared, prepare
from eclad_rapids.images.previews import preview_of_levels
from eclad_rapids.images.sources import stack_pixels
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods.base.engine import Located
from eclad_rapids.methods.base.method import method_named
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.extraction import ExplainOptions
from eclad_rapids.pipeline import budget
from eclad_rapids.pipeline.original_inputs import model_of_run, transform_of_run
from eclad_rapids.runs.answers import answer_text
from eclad_rapids.runs.explanation import Explanation
from eclad_rapids.runs.regions import merge_regions, merge_totals
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import ranking_of


def named_images(images: Any, pattern: str | None = None) -> list[tuple[str, Any]]:
    """List (name, image) pairs, with folders and manifests expanded into their files.

    Files are named by their path below the folder that holds them all, other images by position.
    """
    is_batch = isinstance(images, torch.Tensor | np.ndarray) and images.ndim == 4
    is_collection = is_batch or isinstance(images, list | tuple | Iterator)
    items = images if is_collection else [images]
    found: list[Any] = []
    roots = []
    has_folder_or_manifest = False
    for item in items:
        if not is_path(item):
            found.append(item)
            continue
        path = Path(os.path.abspath(item))  # noqa: PTH100, since links should keep their names
        if not path.exists():
            raise InputError(f"{item} does not exist. Give image files, folders or a manifest.")
        has_folder_or_manifest = has_folder_or_manifest or is_manifest(path) or path.is_dir()
        if is_manifest(path):
            listed = find_files(path, pattern, labelled=False)
            found += [listed.root / name for name in listed.names]
            roots.append(listed.root)
            continue
        files = [path / name for name in list_images(path, pattern)] if path.is_dir() else [path]
        if not files:
            raise InputError(f"{item} holds no images. Give image files or folders of them.")
        found += files
        roots.append(path if path.is_dir() else path.parent)
    if pattern is not None and not has_folder_or_manifest:
        log.warning("--pattern has no effect on images that are given one by one.")
    if not found:
        raise InputError("There are no images to explain. Give at least one.")
    root = os.path.commonpath(roots) if roots else ""
    return [
        (item.relative_to(root).as_posix() if isinstance(item, Path) else str(position), item)
        for position, item in enumerate(found)
    ]


def explain_images(
    run: StoredRun, options: ExplainOptions, named: Sequence[tuple[str, Any]]
) -> Iterator[Explanation]:
    """Yield an explanation for each (name, image) pair, as `named_images` gives them."""
    store, plan = run.store, run.plan
    if not run.traits.marks_novelty:
        warn_if_given(options, "novel_beyond", f"on a run of --method {plan.settings.method}")
    is_preprocessed = all(torch.is_tensor(item) and item.is_floating_point() for _, item in named)
    transform = transform_of_run(
        plan.preprocessing, options.transform, is_preprocessed=is_preprocessed
    )
    module, *_ = model_of_run(store, plan, ModelSource(options.model, options.weights))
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

        def read(item: tuple[str, Any]) -> Prepared:
            name, image = item
            if isinstance(image, Path):
                image = read_picture(image, plan.preprocessing.intensity_range)
            return prepare(image, plan.preprocessing, transform, name)

        def results() -> Iterator[Explanation]:
            for rows in slices(len(named), min(batch_size, plan.block_size)):
                images = list(device.threads.map(read, named[rows]))
                located = locate(
                    stack_pixels([image.pixels for image in images], device), options.novel_beyond
                )
                located = _merged(located, run)
                for i, item in enumerate(named[rows]):
                    yield _explanation(run, located, i, item, images[i], ranking)

        yield from track(results(), "Explaining", len(named))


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
    item: tuple[str, Any],
    image: Prepared,
    ranking: np.ndarray,
) -> Explanation:
    """Build the explanation of the `i`th image of a located batch."""
    plan, (name, source) = run.plan, item
    counts = located.counts[i]
    concepts = pd.RangeIndex(len(counts), name="concept")
    importance = None
    if located.sums is not None:
        means = mean_or_zero(located.sums[i], counts[:, None])
        importance = pd.DataFrame(means, concepts, pd.Index(plan.class_names, name="class"))
    area = pd.Series(counts / plan.n_pixels, concepts, name="area")
    regions = located.regions[i].copy()
    # That spares the memory of a picture for each of many images.
    can_read_again = isinstance(source, Path) and image.window.is_known
    return Explanation(
        name=name,
        predicted=answer_text(plan, located.predicted[i]),
        area=area,
        importance=importance,
        _regions=regions,
        _size=image.size,
        _window=image.window,
        _ranking=ranking,
        _marks_novelty=plan.traits.marks_novelty,
        _review=run.review,
        _picture=source if can_read_again else preview_of_levels(image.pixels),
        _preprocessing=plan.preprocessing,
    )
