"""What a store remembers of its inputs, and what has changed since."""

import hashlib
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids._version import __version__
from eclad_rapids.errors import some_of
from eclad_rapids.execution.journal import Journal
from eclad_rapids.images.datasets import DatasetImages, OtherLabelsError
from eclad_rapids.images.sources import NO_STAMP, ImageSource
from eclad_rapids.images.transforms import is_same_transform
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard, fingerprint
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.precision import accepts
from eclad_rapids.pipeline.resume import CAPTURE_STAGE, blocks_in_common, listing_of
from eclad_rapids.pipeline.settings import flag
from eclad_rapids.store.columns import columns_of, read_columns
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class ModelRecord:
    name: str
    weights: str | None
    fingerprint: str
    n_outputs: int
    probe_scores: list[float]  # on a fixed pattern; they notice a change of code alone
    colour_scores: list[float] | None = None  # the same on a coloured picture
    probe_platform: str | None = None  # what decided how those scores were rounded

    @classmethod
    def of(cls, module: nn.Module, card: ModelCard, trace: Trace) -> "ModelRecord":
        return cls(
            name=card.name,
            weights=card.weights,
            fingerprint=fingerprint(module),
            n_outputs=trace.n_outputs,
            probe_scores=trace.scores,
            colour_scores=trace.colour_scores,
            probe_platform=_platform_of(module),
        )

    def changes_from(self, old: "ModelRecord") -> list[str]:
        if self.fingerprint != old.fingerprint:
            return [f"the model's weights differ from the run's ({old.weights or old.name})"]
        rounds_alike = self.probe_platform is not None and self.probe_platform == old.probe_platform
        tolerance = 1e-3 if rounds_alike else 0.02
        alike = (
            self.n_outputs == old.n_outputs
            and _are_close(self.probe_scores, old.probe_scores, tolerance)
            and _are_close(self.colour_scores, old.colour_scores, tolerance)
        )
        return [] if alike else ["the model gives other outputs from the same weights"]


def _platform_of(module: nn.Module) -> str | None:
    """Describe the CPU kernels in use, or return None on a GPU, whose rounding depends on flags."""
    if any(not value.is_cpu for value in module.parameters()):
        return None
    kernels = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {kernels}, {torch.get_num_threads()} threads"


def _are_close(new: list[float] | None, old: list[float] | None, tolerance: float) -> bool:
    if new is None or old is None:  # The first release recorded no colour scores.
        return True
    return np.allclose(new, old, rtol=0, atol=tolerance * np.abs(old).max())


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
        f"{flag(name)} was {old[name]}, now {new[name]}"
        for name in new
        if name in old and old[name] != new[name]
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
    if is_same_transform(old.preprocessing.transform, plan.preprocessing.transform):
        known = replace(plan.preprocessing, transform=old.preprocessing.transform)
        plan = replace(plan, preprocessing=known)

    def options(plan: Plan) -> dict[str, Any]:
        layers = ",".join(layer.name for layer in plan.layers)
        return plan.settings.in_use() | asdict(plan.preprocessing) | {"layers": layers}

    found = _differences(options(old), options(plan))
    if old.settings.method != plan.settings.method:
        return found[:1]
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
    return found or _changed_images(store, old, images)


def _changed_images(store: Store, old: Plan, images: ImageSource) -> list[str]:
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


def _changed_list(store: Store, old: Plan, images: ImageSource) -> list[str]:
    old_names = store.read("image_name").tolist()
    classes = np.take(old.class_outputs, images.classes)
    same_labels = np.array_equal(store.read("image_class"), classes)
    is_listed = isinstance(images, DatasetImages) and images.listed_labels is not None
    if is_listed and not (same_labels and old_names == list(images.names)):
        raise OtherLabelsError("The labels that the dataset lists are not the run's.")
    if old_names != list(images.names):
        sets = set(old_names), set(images.names)
        moves = {"added": sets[1] - sets[0], "removed": sets[0] - sets[1]}
        found = [
            f"images were {how}: {some_of(sorted(names), 3)}"
            for how, names in moves.items()
            if names
        ]
        return found or ["the images have other labels"]
    return [] if same_labels else ["the images have other labels"]


def _changed_columns(store: Store, images: ImageSource) -> list[str]:
    before, after = (t.to_dict("list") for t in (read_columns(store), columns_of(images)))
    edited = [title for title in before | after if before.get(title) != after.get(title)]
    return [f"the manifest's column {some_of(edited)} differs"] if edited else []


def _edited_images(store: Store, old: Plan, images: ImageSource, n_blocks: int) -> list[str]:
    """Name the images of the first blocks whose content differs from what the run has read."""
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
            return []  # It will be read again.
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
