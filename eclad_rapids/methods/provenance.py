"""What a store remembers of its inputs, and what has changed since."""

import hashlib
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids._version import __version__
from eclad_rapids.errors import some_of
from eclad_rapids.execution.journal import Journal
from eclad_rapids.images.datasets import DatasetImages, ListedLabelError
from eclad_rapids.images.sources import NO_STAMP, ImageSource
from eclad_rapids.methods.columns import columns_of, read_columns
from eclad_rapids.methods.plan import Plan
from eclad_rapids.methods.precision import accepts
from eclad_rapids.methods.settings import flag
from eclad_rapids.methods.worker import CAPTURE_STAGE
from eclad_rapids.models.layers import Trace
from eclad_rapids.models.weights import ModelCard, fingerprint
from eclad_rapids.store.claiming import JOURNAL_FOLDER
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class ModelRecord:
    name: str
    weights: str | None
    fingerprint: str
    n_outputs: int
    probe_scores: list[float]  # on a fixed pattern; they notice a change of code alone

    @classmethod
    def of(cls, module: nn.Module, card: ModelCard, trace: Trace) -> "ModelRecord":
        return cls(card.name, card.weights, fingerprint(module), trace.n_outputs, trace.scores)

    def changes_from(self, old: "ModelRecord") -> list[str]:
        if self.fingerprint != old.fingerprint:
            return [f"the model's weights differ from the run's ({old.weights or old.name})"]
        slack = 0.02 * np.abs(old.probe_scores).max()  # for TF32 and other hardware
        alike = self.n_outputs == old.n_outputs and np.allclose(
            self.probe_scores, old.probe_scores, rtol=0, atol=slack
        )
        return [] if alike else ["the model gives other outputs from the same weights"]


def package_versions() -> dict[str, str]:
    names = ("torch", "timm", "numpy", "zarr", "scikit-learn", "pillow")
    found = {name: metadata.version(name) for name in names}
    return {"eclad-rapids": __version__, "python": platform.python_version(), **found}


def data_fingerprint(store: Store) -> str:
    sha = hashlib.sha256("\0".join(store.read("image_name").tolist()).encode())
    sha.update(store.read("image_digest").astype("<u8").tobytes())
    return sha.hexdigest()


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {old[name]}, now {new[name]}" for name in new if old[name] != new[name]
    ]


def changes(
    store: Store, plan: Plan, model: ModelRecord, images: ImageSource, precision: str
) -> list[str]:
    """Name whatever would give another result than the inputs of `store`.

    `precision` is the one that was asked for, which the plan may have resolved.
    """
    old = Plan.from_attributes(store.attributes)
    if accepts(precision, old.settings.precision):
        plan = replace(plan, settings=replace(plan.settings, precision=old.settings.precision))

    def options(plan: Plan) -> dict[str, Any]:
        layers = ",".join(layer.name for layer in plan.layers)
        return asdict(plan.settings) | asdict(plan.preprocessing) | {"layers": layers}

    found = _differences(options(old), options(plan))
    if old.settings.method != plan.settings.method:
        return found[:1]
    # The probe's pattern depends on the size, so its scores compare only under equal options.
    if not found or model.fingerprint != store.attributes["model"]["fingerprint"]:
        found += model.changes_from(ModelRecord(**store.attributes["model"]))
    if old.class_names != plan.class_names:
        found.append(
            f"the classes were {some_of(old.class_names)}, now {some_of(plan.class_names)}"
        )
    elif old.class_outputs != plan.class_outputs:
        found.append(f"--class-map gave the outputs {some_of(old.class_outputs)}")
    return found or _changed_images(store, old, images)


def _changed_images(store: Store, old: Plan, images: ImageSource) -> list[str]:
    journal = Journal(store.path / JOURNAL_FOLDER)
    if not store.complete and "layout" not in journal:
        return [] if old.n_images == len(images) else ["the number of images differs"]
    old_names = store.read("image_name").tolist()
    classes = np.take(old.class_outputs, images.classes)
    same_labels = np.array_equal(store.read("image_class"), classes)
    is_listed = isinstance(images, DatasetImages) and images.listed_labels is not None
    if is_listed and not (same_labels and old_names == list(images.names)):
        raise ListedLabelError("The labels that the dataset lists are not the run's.")
    if old_names != list(images.names):
        sets = set(old_names), set(images.names)
        moves = {"added": sets[1] - sets[0], "removed": sets[0] - sets[1]}
        found = [
            f"images were {how}: {some_of(sorted(names), 3)}"
            for how, names in moves.items()
            if names
        ]
        return found or ["the images have other labels"]
    if not same_labels:
        return ["the images have other labels"]
    before, after = (t.to_dict("list") for t in (read_columns(store), columns_of(images)))
    if edited := [title for title in before | after if before.get(title) != after.get(title)]:
        return [f"the manifest's column {some_of(edited)} differs"]
    changed = _edited_images(store, old, images, journal)
    return [f"images were changed: {some_of(changed, 3)}"] if changed else []


def _edited_images(store: Store, old: Plan, images: ImageSource, journal: Journal) -> list[str]:
    """Name the images whose content differs from what the run has read."""
    records = {block: f"{CAPTURE_STAGE}/{block}" for block in range(old.n_blocks)}
    blocks = [block for block, name in records.items() if store.complete or name in journal]

    def edited_in(block: int) -> list[str]:
        indices = range(old.n_images)[old.rows(block)]
        record = {} if store.complete else journal.load(records[block])
        stamps = record["stamps"].tolist() if "stamps" in record else [NO_STAMP] * len(indices)
        digests = store.read("image_digest", old.rows(block)).tolist()
        return [
            images.names[index]
            for index, stamp, digest in zip(indices, stamps, digests, strict=True)
            if (stamp == NO_STAMP or images.stamp(index) != stamp)
            and images.digest(index) != digest
        ]

    with ThreadPoolExecutor() as threads:
        found = track(threads.map(edited_in, blocks), "Checking the images", len(blocks))
        return [name for names in found for name in names]
