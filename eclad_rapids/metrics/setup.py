"""What both scores do before their first block: open the inputs, and claim the store."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError, require_choice, require_range, some_of
from eclad_rapids.images.manifests import find_files
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import at_most_per_class, without_unreadable
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.methods.inputs import DataOptions, is_path, open_images
from eclad_rapids.methods.provenance import ModelRecord, package_versions
from eclad_rapids.methods.settings import flag
from eclad_rapids.metrics.subject import trace_subject
from eclad_rapids.models.classes import name_of_output, output_named
from eclad_rapids.models.detectors import detector_preprocessing, is_detector
from eclad_rapids.models.layers import Trace
from eclad_rapids.models.loading import ModelSource, preprocessing_of
from eclad_rapids.models.network import TARGETS
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.store.claiming import claim, seal
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class Setup:
    source: ModelSource
    module: nn.Module
    card: ModelCard
    trace: Trace
    images: ImageSource
    label: int | None
    skipped: Sequence[str]

    @property
    def record(self) -> dict[str, Any]:
        return asdict(ModelRecord.of(self.module, self.card, self.trace))

    def output_name(self, output: int) -> str:
        return name_of_output(output, self.trace.n_outputs, self.card.class_names)

    @property
    def warnings(self) -> list[str]:
        softmax = (
            "The model ends in a softmax, whose gradients saturate. Return the logits instead."
        )
        skipped = (
            f"{len(self.skipped)} unreadable images were skipped: {some_of(self.skipped, 20)}."
        )
        return [softmax] * self.trace.gives_probabilities + [skipped] * bool(self.skipped)


def check_options(target: str, steps: int, options: DataOptions, batch_size: int | None) -> None:
    require_choice("--target", target, TARGETS)
    require_range("--steps", steps, 2, 10_000)
    require_range("--max-per-class", options.max_per_class, 1)
    require_range("--seed", options.seed, 0)
    require_range("--batch-size", batch_size, 1)


def set_up(source: ModelSource, data: Any, options: DataOptions, label: str | int | None) -> Setup:
    """No labels are needed, so `data` may be any folder of images."""
    files = find_files(Path(data), options.pattern, labelled=False) if is_path(data) else None
    module, card = source.load()
    usual = preprocessing_of(module)
    if is_detector(module):
        # The first image sets the proportions.
        first = open_images(data, files, Preprocessing((4, 4)), options).read(0)
        usual = detector_preprocessing(module, first.size)
    images = open_images(data, files, usual, options)
    traced, output = trace_subject(module, images.preprocessing), None
    if label is not None:
        output = output_named(label, traced.n_outputs, card.class_names, options.class_map)
        if str(label) in images.class_names and len(images.class_names) > 1:
            log.info("Using the images of the class %s only", label)
            chosen = images.classes == images.class_names.index(str(label))
            images = images.subset(np.flatnonzero(chosen).tolist())
    if options.max_per_class is not None:
        images = images.subset(
            at_most_per_class(images.classes, options.max_per_class, options.seed)
        )
    skipped: Sequence[str] = ()
    if options.skip_unreadable:
        images, skipped = without_unreadable(images)
    log.info("%d images at %d × %d", len(images), *images.preprocessing.size)
    return Setup(source, module, card, traced, images, output, skipped)


def content_fingerprint(images: ImageSource) -> str:
    """Reading every file first costs little beside the attributions."""
    with ThreadPoolExecutor() as threads:
        pending = threads.map(images.digest, range(len(images)))
        digests = list(track(pending, "Checking the images", len(images)))
    return hashlib.sha256(json.dumps([list(images.names), digests]).encode()).hexdigest()


@contextmanager
def claimed(
    out: Path,
    kind: str,
    setups: Sequence[Setup],
    settings: Mapping[str, Any],
    fingerprints: Mapping[str, str],
    block_size: int,
    *,
    overwrite: bool,
) -> Iterator[Store]:
    """The store to fill, unless it is complete. `fingerprints` are of the sets of images."""
    settings = json.loads(
        json.dumps({**settings, **setups[0].images.preprocessing.in_use()}, default=int)
    )
    models = [setup.record for setup in setups]

    def changes(store: Store) -> list[str]:
        old = store.attributes
        found = [
            f"{flag(name)} was {old['settings'].get(name)}, now {value}"
            for name, value in settings.items()
            if old["settings"].get(name) != value
        ]
        if len(old["models"]) != len(models):
            return [*found, "the number of --weights differs"]
        for before, now in zip(old["models"], models, strict=True):
            found = found or ModelRecord(**now).changes_from(ModelRecord(**before))
        return found + [
            f"the {k} differ" for k, v in fingerprints.items() if old["fingerprints"][k] != v
        ]

    attributes = {
        "kind": kind,
        "settings": settings,
        "models": models,
        "fingerprints": dict(fingerprints),
        "block_size": block_size,
        "versions": package_versions(),
    }
    with claim(out, attributes, changes, overwrite=overwrite) as store:
        if store.complete:
            log.info("%s already holds this result", out)
            store.verify(checksums=False)
            seal(store)
        yield store


def require_detections(outputs: np.ndarray, models: Sequence[str]) -> None:
    for row, model in zip(outputs, models, strict=True):
        if (row < 0).all():
            raise InputError(
                f"{model} detects nothing in any of the {len(row)} images, so there is nothing to "
                "score. Check --weights, --label and --size."
            )
