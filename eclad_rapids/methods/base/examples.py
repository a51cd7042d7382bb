"""Choosing a run's example images, and writing them to its store."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.runs.examples import HARD_CASE, WHOLE_IMAGE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present
from eclad_rapids.sources.labels import is_in_class
from eclad_rapids.sources.previews import preview, preview_size
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.windows import resize_labels

_MAX_EXAMPLES = 200
_MAX_CONCEPTS = 50
_MAX_CLASSES = 6  # per concept
_MAX_PER_CLASS = 4
_WHOLE_IMAGES = 12
_MAX_ERRORS, _MAX_UNSURE = 24, 8


def _typical_examples(run: StoredRun) -> list[tuple[int, int]]:
    """Choose (image, concept) pairs in which the concept's area is nearest its class's median."""
    summary, plan, groups = run.measure_concepts(), run.plan, run.groups().tocsc()
    concepts = summary.ranking[:_MAX_CONCEPTS].tolist()
    counts = np.concatenate([part[:, concepts].toarray() for _, part in run.areas()])
    per_concept = _MAX_EXAMPLES // max(1, len(concepts))
    pairs = []
    for concept, areas in zip(concepts, counts.T, strict=True):
        has_concept = is_present(areas, plan) if summary.presence[concept].any() else areas > 0
        shown_classes = summary.classes_to_show(concept)[: min(per_concept, _MAX_CLASSES)]
        for position in sorted(shown_classes):
            images = np.flatnonzero(has_concept & is_in_class(groups, position))
            if len(images):
                per_class = min(per_concept // len(shown_classes), _MAX_PER_CLASS)
                from_median = np.abs(areas[images] - np.median(areas[images]))
                chosen = np.argsort(from_median, kind="stable")[:per_class]
                pairs += [(image, concept) for image in images[chosen].tolist()]
    return list(dict.fromkeys(pairs))


def _whole_image_examples(classes: np.ndarray, seed: int) -> list[tuple[int, int]]:
    """Draw images at random, from each class in turn, as (image, `WHOLE_IMAGE`) pairs."""
    rng = random_generator(seed, Stream.WHOLE_IMAGE_EXAMPLES)
    some_classes = rng.permutation(np.unique(classes))[:_WHOLE_IMAGES]
    queues = [rng.permutation(np.flatnonzero(classes == k))[:_WHOLE_IMAGES] for k in some_classes]
    turns = (i for turn in itertools.zip_longest(*queues) for i in turn if i is not None)
    return [(int(image), WHOLE_IMAGE) for image in sorted(itertools.islice(turns, _WHOLE_IMAGES))]


def _hard_examples(run: StoredRun) -> list[tuple[int, int]]:
    """Choose the surest errors and the least sure other answers, as (image, `HARD_CASE`) pairs."""
    order, n_errors = run.answers.hardest_first().tolist(), int(run.is_wrong().sum())
    chosen = order[: min(n_errors, _MAX_ERRORS)] + order[n_errors : n_errors + _MAX_UNSURE]
    return [(image, HARD_CASE) for image in chosen]


def write_examples(run: StoredRun, images: Source) -> None:
    """Choose the example images, and store their previews and regions under `examples/`."""
    store, plan, region_array = run.store, run.plan, run.traits.region_array
    pairs = _typical_examples(run)
    pairs += _whole_image_examples(run.classes(), plan.settings.seed) + _hard_examples(run)
    image_of, concept_of = np.array(pairs).T
    size = preview_size(plan.preprocessing.size)

    @lru_cache(maxsize=1)
    def block_labels(block: int) -> np.ndarray:
        return run.regions(plan.rows(block))

    distinct, picture_of = np.unique(image_of, return_inverse=True)
    images = replace(images, digests=store.read("image_digest"))
    places = (divmod(image, plan.block_size) for image in distinct.tolist())
    with ThreadPoolExecutor() as threads:
        previews = threads.map(partial(preview, images), distinct.tolist())
        labels = [resize_labels(block_labels(block)[row], size) for block, row in places]
        store.put("examples/pixels", np.stack(list(previews)), "picture", "y", "x", "colour")
    axes = store.array(region_array).metadata.dimension_names[1:]
    # This group's `concept` is an array along `example`, so the axis needs another name here.
    axes = ["mask" if axis == "concept" else axis for axis in axes]
    store.put(f"examples/{region_array}", np.stack(labels), "picture", *axes)
    for name, values in {
        "image": image_of,
        "concept": concept_of,
        "picture_index": picture_of,
    }.items():
        store.put(f"examples/{name}", values.astype(np.int64), "example")
