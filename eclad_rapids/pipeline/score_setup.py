"""What both scores do before their first block: open the inputs, and claim the store."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError, require_choice, require_range, some_of
from eclad_rapids.images.manifests import find_files
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import limited_per_class, skipped_cautions, without_unreadable
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.transforms import is_same_transform
from eclad_rapids.models.behaviour import checked_trace
from eclad_rapids.models.classes import name_of_output, output_named
from eclad_rapids.models.detectors import DetectorHead, detector_preprocessing, is_detector
from eclad_rapids.models.heads import Head
from eclad_rapids.models.loading import ModelSource, preprocessing_of
from eclad_rapids.models.network import TARGETS
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.pipeline.inputs import DataOptions, is_path, model_cautions, open_images
from eclad_rapids.pipeline.provenance import ModelRecord, package_versions
from eclad_rapids.pipeline.settings import flag
from eclad_rapids.store.claim import claim, seal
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
    cautions: Sequence[str]

    @property
    def record(self) -> dict[str, Any]:
        return asdict(ModelRecord.of(self.module, self.card, self.trace))

    def head(self, score: str) -> Head:
        outputs = tuple(range(self.trace.n_outputs))
        kind = DetectorHead if is_detector(self.module) else Head
        names = tuple(map(self.output_name, outputs))
        return kind(outputs=outputs, names=names, score=score, location=self.trace.logit_location)

    def output_name(self, output: int) -> str:
        return name_of_output(output, self.trace.n_outputs, self.card.class_names)

    @property
    def warnings(self) -> list[str]:
        return [*self.cautions, *skipped_cautions(self.skipped)]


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
    usual = preprocessing_of(module, sets_colours=options.sets_colours)
    if is_detector(module):
        # The first image sets the proportions.
        first = open_images(data, files, Preprocessing((4, 4)), options).read(0)
        usual = detector_preprocessing(module, first.size)
    images = open_images(data, files, usual, options)
    traced, output = checked_trace(module, images.preprocessing, len(images.class_names)), None
    cautions = model_cautions(module, card, traced, images, options)
    if label is not None:
        output = output_named(label, traced.n_outputs, card.class_names, options.class_map)
        if str(label) in images.class_names and len(images.class_names) > 1:
            chosen = images.classes == images.class_names.index(str(label))
            log.info("Using the class %s only: %d of %d images", label, chosen.sum(), len(chosen))
            images = images.subset(np.flatnonzero(chosen).tolist())
    images = limited_per_class(images, options.max_per_class, options.seed)
    skipped: Sequence[str] = ()
    if options.skip_unreadable:
        images, skipped = without_unreadable(images)
    log.info("%d images at %d × %d", len(images), *images.preprocessing.size)
    return Setup(source, module, card, traced, images, output, skipped, cautions)


def pinned(images: ImageSource) -> ImageSource:
    """Decode every image once, so that none can stop the run late or change unnoticed.

    That costs little beside the attributions.
    """
    with ThreadPoolExecutor() as threads:
        pending = threads.map(lambda index: images.read(index).digest, range(len(images)))
        digests = list(track(pending, "Checking the images", len(images)))
    return replace(images, digests=np.array(digests, np.uint64))


def _content_fingerprint(images: ImageSource) -> str:
    """Return a fingerprint of `pinned` images."""
    digests = np.asarray(images.digests).tolist()
    return hashlib.sha256(json.dumps([list(images.names), digests]).encode()).hexdigest()


def _explained_outputs(store: Store) -> list[int | None] | None:
    """Return the output that `--label` meant for each model, if the store shows it."""
    if "label_outputs" in store.attributes or not store.complete:
        return store.attributes.get("label_outputs")
    return store.read("output").max(axis=1).tolist()  # The first release did not record it.


@contextmanager
def claimed(
    out: Path,
    kind: str,
    setups: Sequence[Setup],
    settings: Mapping[str, Any],
    image_sets: Mapping[str, ImageSource],
    block_size: int,
    *,
    overwrite: bool,
) -> Iterator[Store]:
    """The store to fill, unless it is complete. `image_sets` must be `pinned`."""
    fingerprints = {name: _content_fingerprint(images) for name, images in image_sets.items()}
    settings = json.loads(
        json.dumps({**settings, **setups[0].images.preprocessing.in_use()}, default=int)
    )
    models, outputs = [setup.record for setup in setups], [setup.label for setup in setups]

    def changes(store: Store) -> list[str]:
        old = store.attributes
        now = dict(settings)
        if is_same_transform(old["settings"].get("transform"), now["transform"]):
            now["transform"] = old["settings"].get("transform")
        found = [
            f"{flag(name)} was {old['settings'].get(name)}, now {now.get(name)}"
            for name in old["settings"] | now
            if old["settings"].get(name) != now.get(name)
        ]
        if not found and now["label"] is not None:
            explained = _explained_outputs(store) or outputs
            if explained != outputs:
                found.append(f"--label meant output {some_of(explained)}, now {some_of(outputs)}")
        if len(old["models"]) != len(models):
            return [*found, "the number of --weights differs"]
        for before, model in zip(old["models"], models, strict=True):
            found = found or ModelRecord(**model).changes_from(ModelRecord(**before))
        return found + [
            f"the {k} differ" for k, v in fingerprints.items() if old["fingerprints"][k] != v
        ]

    attributes = {
        "kind": kind,
        "settings": settings,
        "models": models,
        "label_outputs": outputs,
        "fingerprints": fingerprints,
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
