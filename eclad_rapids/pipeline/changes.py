"""Naming what differs between a stored run and the inputs of the command at hand."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from eclad_rapids._progress import track
from eclad_rapids.errors import some_of
from eclad_rapids.execution.journal import Journal
from eclad_rapids.pipeline.budget import can_resume_with
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.provenance import ModelRecord, boxes_fingerprint, differences
from eclad_rapids.pipeline.resume import CAPTURE_STAGE, blocks_in_common, label_arrays, listing_of
from eclad_rapids.pipeline.settings import Settings, settings_in_use
from eclad_rapids.sources.datasets import StoredLabelsDifferError
from eclad_rapids.sources.source import NO_STAMP, Source
from eclad_rapids.sources.transforms import is_same_transform
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import Store

# These have no option of their own.
_FOLLOW_THE_SIZE = ("fit", "fill", "masks_fill", "keeps_scale", "inner_size", "is_letterbox")


def run_changes(
    store: Store, old: Plan, plan: Plan, model: ModelRecord, images: Source, asked: Settings
) -> list[str]:
    """Describe each difference from a stored run's inputs that would change the result.

    `old` is the store's plan. `asked` has the settings as they were given, before `plan` resolved
    any `auto`.
    """
    if old.task.title != plan.task.title:
        return [f"it was made with {old.task.title}, now {plan.task.title}"]
    if asked.descriptors == "auto":
        plan = replace(plan, settings=replace(plan.settings, descriptors=old.settings.descriptors))
    if can_resume_with(asked.precision, old.settings.precision):
        plan = replace(plan, settings=replace(plan.settings, precision=old.settings.precision))
    if is_same_transform(old.preprocessing.transform, plan.preprocessing.transform):
        as_recorded = replace(plan.preprocessing, transform=old.preprocessing.transform)
        plan = replace(plan, preprocessing=as_recorded)

    def options(plan: Plan) -> dict[str, Any]:
        layers = ",".join(layer.name for layer in plan.layers)
        others = {"layers": layers, "min_confidence": plan.task.min_confidence}
        used = {k: v for k, v in asdict(plan.preprocessing).items() if k not in _FOLLOW_THE_SIZE}
        return settings_in_use(plan.settings) | used | others

    before, now = options(old), options(plan)
    in_both = [name for name in now if name in before]  # The options in use can differ.
    found = differences(
        {name: before[name] for name in in_both}, {name: now[name] for name in in_both}
    )
    if old.settings.method != plan.settings.method:
        return found[:1]  # The method comes first, and the rest follows from it.
    if not found and old.preprocessing.inner_size != plan.preprocessing.inner_size:
        found.append("the detector resized its input a second time")
    if old.logit_location != plan.logit_location:
        found.append("its logits were read from the model's output in another way")
    # The probe's pattern depends on the size, so its scores compare only under equal options.
    if not found or model.fingerprint != store.attributes["model"]["fingerprint"]:
        found += model.changes_from(ModelRecord(**store.attributes["model"]))
    if old.class_names != plan.class_names:
        found.append(
            f"the classes were {some_of(old.class_names)}, now {some_of(plan.class_names)}"
        )
    elif old.class_outputs != plan.class_outputs:
        found.append(f"--class-map gave the outputs {some_of(old.class_outputs)}")
    if store.complete and store.attributes["data"].get("boxes") != boxes_fingerprint(images):
        found.append("the images have other boxes")
    return found or _changed_images(store, old, images)


def _changed_images(store: Store, old: Plan, images: Source) -> list[str]:
    """Describe how the images differ from the run's: in their list, columns or content."""
    n_blocks = old.n_blocks
    if store.complete:
        found = _changed_list(store, old, images) or _changed_columns(store, images)
    elif store.attributes.get("listing") == listing_of(images):
        found = []
    elif (kept := blocks_in_common(store, old, images)) is not None:
        found, n_blocks = [], kept
    else:
        found = _changed_list(store, old, images)
    if not found and (changed := _edited_images(store, old, images, n_blocks)):
        return [f"images were changed: {some_of(changed, 3)}"]
    return found


def _changed_list(store: Store, old: Plan, images: Source) -> list[str]:
    """Describe how the images' names or labels differ from the run's."""
    old_names = store.read("image_name").tolist()
    labels = label_arrays(old, images)
    same_labels = all(
        np.array_equal(store.read(name), labels[name], equal_nan=True) for name in labels
    )
    is_listed = images.listed_labels is not None
    if is_listed and not (same_labels and old_names == list(images.names)):
        raise StoredLabelsDifferError("The labels that the dataset lists are not the run's.")
    if old_names != list(images.names):
        before, now = set(old_names), set(images.names)
        moves = {"added": now - before, "removed": before - now}
        found = [
            f"images were {verb}: {some_of(sorted(names), 3)}"
            for verb, names in moves.items()
            if names
        ]
        return found or ["the images have other labels"]
    return [] if same_labels else ["the images have other labels"]


def _changed_columns(store: Store, images: Source) -> list[str]:
    before = read_columns(store).to_dict("list")
    after = images.manifest_columns().to_dict("list")
    edited = [title for title in before | after if before.get(title) != after.get(title)]
    return [f"the manifest's column {some_of(edited)} differs"] if edited else []


def _edited_images(store: Store, old: Plan, images: Source, n_blocks: int) -> list[str]:
    """Name the images in the first `n_blocks` blocks that changed after the run read them."""
    journal = Journal.of(store)
    records = {block: f"{CAPTURE_STAGE}/{block}" for block in range(n_blocks)}
    blocks = [block for block, name in records.items() if store.complete or name in journal]

    def edited_in(block: int) -> list[str]:
        indices = range(old.n_images)[old.rows(block)]
        record = journal.get(records[block]) or {}
        if "digests" in record:
            digests = record["digests"].tolist()
        elif store.complete or store.is_intact("image_digest", old.rows(block)):
            digests = store.read("image_digest", old.rows(block)).tolist()
        else:
            return []  # The block is damaged, so the run will read its images again.
        stamps = record["stamps"].tolist() if "stamps" in record else [NO_STAMP] * len(indices)
        return [
            images.names[index]
            for index, stamp, digest in zip(indices, stamps, digests, strict=True)
            if (stamp == NO_STAMP or images.stamp(index) != stamp)
            and images.digest(index) != digest
        ]

    with ThreadPoolExecutor() as threads:
        found = track(threads.map(edited_in, blocks), "Checking the images", len(blocks))
        return [name for names in found for name in names]
