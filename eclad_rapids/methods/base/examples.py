"""Choosing a run's example images, and writing them to its store."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.images.previews import preview, preview_size
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.examples import WHOLE_IMAGE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import Summary, is_present

_MAX_EXAMPLES, _MAX_CONCEPTS, _MAX_CLASSES, _MAX_PER_CLASS = 200, 50, 6, 4
_WHOLE_IMAGES = 12


def _typical(
    summary: Summary, counts: np.ndarray, classes: np.ndarray, plan: Plan
) -> list[tuple[int, int]]:
    """(image, concept) pairs: in each class, the images where the concept's area is most usual."""
    concepts = summary.ranking[:_MAX_CONCEPTS].tolist()
    each = _MAX_EXAMPLES // len(concepts)
    pairs = []
    for concept in concepts:
        areas = counts[:, concept]
        shown = is_present(areas, plan) if summary.presence[concept].any() else areas > 0
        common = summary.classes_to_show(concept)[: min(each, _MAX_CLASSES)]
        for position in sorted(common):
            images = np.flatnonzero(shown & (classes == position))
            if len(images):
                unusual = np.abs(areas[images] - np.median(areas[images]))
                chosen = np.argsort(unusual, kind="stable")[
                    : min(each // len(common), _MAX_PER_CLASS)
                ]
                pairs += [(image, concept) for image in images[chosen].tolist()]
    return pairs


def _whole(classes: np.ndarray, seed: int) -> list[tuple[int, int]]:
    """A random draw in which the classes take turns."""
    rng = random_generator(seed, Stream.WHOLE_IMAGE_EXAMPLES)
    some_classes = rng.permutation(classes.max() + 1)[:_WHOLE_IMAGES]
    queues = [rng.permutation(np.flatnonzero(classes == k))[:_WHOLE_IMAGES] for k in some_classes]
    turns = (i for turn in itertools.zip_longest(*queues) for i in turn if i is not None)
    return [(int(image), WHOLE_IMAGE) for image in sorted(itertools.islice(turns, _WHOLE_IMAGES))]


def write_examples(run: StoredRun, images: ImageSource) -> None:
    store, plan, region_array = run.store, run.plan, run.traits.region_array
    pairs = _typical(run.summary, store.read("pixel_count"), images.classes, plan)
    image_of, concept_of = np.array(pairs + _whole(images.classes, plan.settings.seed)).T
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
