"""Resuming an unfinished run whose files were damaged or whose list of images has changed."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.execution.journal import Journal
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.sources.source import Source
from eclad_rapids.store.dense import layer_array_name
from eclad_rapids.store.group import Store

CAPTURE_STAGE = "capture"
SENSITIVITY_STAGE = "sensitivities"  # maps that the capture sets aside for scoring
REDRAW_STAGE = "redraw"  # random draws for blocks that were captured with another list of images

_CAPTURED_ARRAYS = (
    *("predicted_class", "confidence", "class_odds", "found_class", "detections"),
    *("image_digest", "image_size", "image_window"),
)


def listing_of(images: Source) -> str:
    """Return a fingerprint of the images' names and labels."""
    labels = images.classes if images.labels is None else images.labels
    text = json.dumps([list(images.names), labels.tolist()])
    return hashlib.sha256(text.encode()).hexdigest()


def label_arrays(plan: Plan, images: Source) -> dict[str, np.ndarray]:
    """Return the array in which a store keeps the images' labels, by name, if they have any."""
    if plan.task.has_one_label:
        return {"image_class": np.take(plan.class_outputs, images.classes)}
    return {} if images.labels is None else {"image_label": images.labels}


def blocks_in_common(store: Store, old: Plan, images: Source) -> int | None:
    """Count the leading blocks that a new list of images leaves as they are.

    Return None if the list differs in a block that the run has read, or after its last one.
    """
    journal = Journal.of(store)
    if not any(name.startswith(f"{CAPTURE_STAGE}/") for name in journal.names()):
        return 0
    shared = min(old.n_images, len(images))
    names = store.read("image_name")[:shared]
    differs = names != np.array(images.names[:shared], names.dtype)
    for name, labels in label_arrays(old, images).items():
        differs |= (store.read(name)[:shared] != labels[:shared]).reshape(shared, -1).any(axis=1)
    first_difference = int(np.append(differs, True).argmax())  # `shared` if there is none
    block = first_difference // old.block_size
    is_unread = block < old.n_blocks and f"{CAPTURE_STAGE}/{block}" not in journal
    return block if is_unread else None


def prepare_to_resume(store: Store, plan: Plan, images: Source) -> Plan:
    """Forget the work that must be done again, and return the store's plan, updated."""
    journal = Journal.of(store)
    listing = listing_of(images)
    if store.attributes.get("listing", listing) != listing or plan.n_images != len(images):
        kept = blocks_in_common(store, plan, images) or 0
        log.info("The list of images has changed. The first %d blocks are kept.", kept)
        for name in journal.names():
            stage, _, block = name.partition("/")
            if stage in (CAPTURE_STAGE, SENSITIVITY_STAGE):
                if int(block) >= kept:
                    journal.forget(name)
            elif stage == REDRAW_STAGE or _stage_order(name, plan) is not None:
                journal.forget(name)
        store.update(n_images=len(images), listing=listing, kept_blocks=kept)
        plan = replace(plan, n_images=len(images))
    damaged = journal.damaged()
    if orders := [order for name in damaged if (order := _stage_order(name, plan)) is not None]:
        # Redo the later stages too: on other hardware the damaged one may give other results.
        for name in journal.names():
            if (order := _stage_order(name, plan)) is not None and order > min(orders):
                journal.forget(name)
    journal.forget_damaged(damaged)
    return plan


def _stage_order(record: str, plan: Plan) -> tuple[int, int] | None:
    """Return a key that sorts a record such as "pass-2/7" by when its stage runs.

    Return None unless the stage is one of the method's stages besides the capture.
    """
    stages = list(plan.traits.stages)
    stage, _, number = record.partition("/")[0].partition("-")
    return (stages.index(stage), int(number or 0)) if stage in stages else None


def has_intact_chunks(store: Store, plan: Plan, stage: str, block: int) -> bool:
    """Say whether all that a stage wrote to the store for a block can still be read."""
    if stage == CAPTURE_STAGE:
        dense = (
            layer_array_name(g, layer.name) for g in ("lads", "gradients") for layer in plan.layers
        )
        names: tuple[str, ...] = (*_CAPTURED_ARRAYS, *plan.traits.captured, *dense)
    else:
        names = plan.traits.stages.get(stage, ())
    return all(store.is_intact(name, plan.rows(block)) for name in names if name in store)
