"""Training a classifier on class folders, into a weights file that describes itself."""

import copy
import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import nn

from eclad_rapids._files import make_folder
from eclad_rapids._progress import log, track
from eclad_rapids._remote import local_file
from eclad_rapids.backend.device import Device, choose_torch_device, slices
from eclad_rapids.errors import InputError, RunError, some_of
from eclad_rapids.models.architectures import build_model, library_of
from eclad_rapids.models.files.formats import refuse_model_file
from eclad_rapids.models.loading import card_of, preprocessing_of
from eclad_rapids.models.logits import run_for_logits
from eclad_rapids.models.network import fastest_memory_format
from eclad_rapids.models.placement import moved_to
from eclad_rapids.models.tracing import Trace, trace
from eclad_rapids.models.training_record import TrainingRecord, record_path, write_record
from eclad_rapids.models.weights import ModelCard, write_weights
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.options.studies import TrainOptions
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.labels import are_measurements, lists_several_names
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.sources.source import Batch, Source
from eclad_rapids.sources.splits import is_validation_split, split_column
from eclad_rapids.sources.twins import looks_of
from eclad_rapids.sources.unused_preprocessing import warn_of_unused_preprocessing
from eclad_rapids.store.locks import reserved
from eclad_rapids.tasks.logit_location import LogitLocation
from eclad_rapids.training.recipes import RECIPES, Recipe
from eclad_rapids.training.split import (
    by_split,
    column_groups,
    split_images,
    with_twins_joined,
    with_units,
    without_twins_of,
)

REVISION = 2  # raised whenever the same options train another model, so that no study reuses one


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What `train` has made.

    Attributes
    ----------
    weights : pathlib.Path
        The weights file.
    class_names : tuple of str
        The classes, in the order of the model's outputs.
    epochs : int
        How many passes over the images were made.
    train_accuracy : float
        The share of the training images that the model gets right.
    held_out_accuracy : float or None
        The same for the images that were kept for testing, if there were any.
    held_out_images : int
        How many those were.

    Examples
    --------
    >>> result = eclad.train(
    ...     "resnet10t", data, out="letters.safetensors", from_scratch=True, size=48, epochs=1,
    ...     overwrite=True,
    ... )
    >>> result.class_names, result.held_out_images
    (('A', 'B'), 2)
    """

    weights: Path
    class_names: tuple[str, ...]
    epochs: int
    train_accuracy: float
    held_out_accuracy: float | None
    held_out_images: int


@takes_options(TrainOptions)
def train(options: TrainOptions) -> TrainingResult:
    """Train a classifier, and write a weights file that describes itself.

    The file names the architecture, the classes and the preprocessing, so `extract` needs nothing
    else. A file beside it records the training images, so that an audit can tell them from new
    ones. Of a manifest with splits, only the training split is trained on. Twins, which are exact
    or near copies, are held out together. All images are held in memory.

    Returns
    -------
    TrainingResult
        The file's path, and the accuracy that the model reached.

    Examples
    --------
    >>> result = eclad.train(
    ...     "resnet10t", data, out="letters.safetensors", from_scratch=True, size=48, epochs=1,
    ...     overwrite=True,
    ... )
    >>> result.weights.name
    'letters.safetensors'
    """
    out = local_file(options.out)
    if out.suffix != ".safetensors" or out.is_dir():
        raise InputError(f"--out must be a file that ends in .safetensors, not {out}.")
    make_folder(out.parent)
    with reserved(out):
        if out.exists() and not options.overwrite:
            raise InputError(
                f"{out} exists. Choose another --out, or add --overwrite to replace it."
            )
        return _train(options, out)


def _train(options: TrainOptions, out: Path) -> TrainingResult:
    model, data, seed = options.model, options.data, options.seed
    if options.recipe == "paper":
        warn_if_given(options, "turns", "with --recipe paper")
        warn_if_given(options, "brightness", "with --recipe paper")
    if not options.held_out:
        warn_if_given(options, "group", "with --held-out 0")
    refuse_model_file(model, "train")
    if library_of(model) is None:
        warn_if_given(options, "from_scratch", "on a model that your own function builds")
    device = torch.device(choose_torch_device(options.device))
    images = open_source(data, options.pattern)
    if are_measurements(images):
        raise InputError(
            "The manifest's labels are not whole numbers, so they are no classes, and `train` "
            "makes only classifiers. If they are grades, give each a name."
        )
    if lists_several_names(images):
        raise InputError(
            "Some labels look like lists of names, and `train` makes only models that give one "
            "class. If each list is a class, give it a plain name."
        )
    n_classes = len(images.class_names)
    if n_classes < 2:
        raise InputError(f"{data} has one class, and a classifier needs two or more.")
    by_split(images)  # These two refuse a bad manifest before a model is downloaded.
    column_groups(images, options.group)
    sizes = zip(images.class_names, np.bincount(images.classes), strict=True)
    log.info("Images per class: %s", some_of((f"{name} {size}" for name, size in sizes), 50))

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        module = build_model(model, pretrained=not options.from_scratch, n_classes=n_classes)
        # The model adapts to any interpolation, so training takes the quicker one.
        given: dict[str, Any] = {"interpolation": "bilinear"} | options.preprocessing_given
        preprocessing = preprocessing_of(module).overridden(**given)
        module.eval()
        traced = trace(module, preprocessing, n_classes=n_classes)
        if traced.n_outputs != n_classes:
            raise InputError(
                f"{model} has {traced.n_outputs} outputs. Give it {n_classes}, one per class."
            )
        locations = {  # by whether the module is in training mode
            False: traced.logit_location,
            True: _location_in_training(module, preprocessing, traced),
        }
        images = images.prepared_by(preprocessing, None)
        warn_of_unused_preprocessing(options, images)
        images, batch, kept, held = _read_and_divide(images, options)
        trainer = _Trainer(
            moved_to(module, device), locations, images, batch.pixels, options.batch_size, device
        )
        recipe = RECIPES[options.recipe](module, trainer.steps(len(kept)), options)
        epochs_run = trainer.fit(recipe, kept, held)
        result = TrainingResult(
            weights=out,
            class_names=images.class_names,
            epochs=epochs_run,
            train_accuracy=trainer.evaluate(kept)[1],
            held_out_accuracy=trainer.evaluate(held)[1] if len(held) else None,
            held_out_images=len(held),
        )
    record = TrainingRecord(tuple(batch.digests[kept.numpy()].tolist()))
    write_weights(out, module, ModelCard(card_of(module).name, preprocessing, images.class_names))
    write_record(out, record)
    log.info("%s records the training images. Keep it private if they are.", record_path(out))
    return result


def _location_in_training(
    module: nn.Module, preprocessing: Preprocessing, traced: Trace
) -> LogitLocation:
    """Find the logits in training mode, in which a model may leave its softmax out."""
    if traced.logit_location == LogitLocation():
        return traced.logit_location
    twin = copy.deepcopy(module)  # A pass in training mode changes BatchNorm's statistics.
    twin.train()
    return trace(twin, preprocessing, n_classes=traced.n_outputs).logit_location


def _read_and_divide(
    listed: Source, options: TrainOptions
) -> tuple[Source, Batch, torch.Tensor, torch.Tensor]:
    """Read the images to use. Also return their positions for training, and those held out.

    A manifest's validation split is what is held out, if it has one. Its test split is not used.
    """
    training, others = by_split(listed)
    validation = others[:0]
    if len(others):
        with closing(Device()) as host:
            own, rest = with_units([(listed, training), (listed, others)], options.group, host)
        training = without_twins_of(rest, own).positions
        splits = split_column(listed.manifest_columns())
        assert splits is not None
        if options.held_out:
            validation = np.flatnonzero(splits.map(is_validation_split))
        log.info("Training on the manifest's training split, and not on %d others", len(others))
    if missing := set(listed.classes) - set(listed.classes[training]):
        names = (listed.class_names[k] for k in sorted(missing))
        raise InputError(f"No image of {some_of(names)} is left to train on. Add some.")
    images = listed.subset([*training, *validation])
    batch = _read_all(images)
    if len(validation):
        positions = torch.arange(len(images))
        return images, batch, positions[: len(training)], positions[len(training) :]
    groups = column_groups(images, options.group)
    if options.held_out:
        groups = with_twins_joined(groups, looks_of(batch.pixels)["signature"], batch.digests)
    return images, batch, *split_images(images.classes, groups, options.held_out, options.seed)


def _read_all(images: Source) -> Batch:
    with closing(Device()) as host:
        needed = 2 * len(images) * images.read(0).pixels.nbytes
        if needed > host.free_bytes():
            raise InputError(
                f"Training holds all images in memory, which takes {decimal(needed)}. Lower "
                "--size, or train with your own code and give its weights to `eclad extract`."
            )
        return images.read_many(range(len(images)), host)


class _Trainer:
    """A model's training loop, with all images in host memory."""

    def __init__(
        self,
        module: nn.Module,
        locations: dict[bool, LogitLocation],
        images: Source,
        pixels: torch.Tensor,
        batch_size: int,
        device: torch.device,
    ) -> None:
        self._module = module
        self._locations = locations  # by whether the module is in training mode
        self._preprocessing = images.preprocessing
        self._memory_format = fastest_memory_format(module, images.preprocessing)
        self._batch_size = batch_size
        self._device = device
        self._classes = torch.from_numpy(images.classes)
        self._pixels = pixels

    def steps(self, n_images: int) -> int:
        """Return the number of batches in an epoch of that many images."""
        # Batches of nearly equal size, and none of one image, which BatchNorm cannot take.
        return max(1, min(math.ceil(n_images / self._batch_size), n_images // 2))

    def _logits(self, pixels: torch.Tensor) -> torch.Tensor:
        inputs = normalise(self._preprocessing, pixels).contiguous(
            memory_format=self._memory_format
        )
        return run_for_logits(self._locations[self._module.training], self._module, inputs)

    def _batch(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = self._pixels[indices].to(self._device).float()
        return pixels, self._classes[indices].to(self._device)

    def fit(self, recipe: Recipe, kept: torch.Tensor, held: torch.Tensor) -> int:
        """Train on the `kept` images, test on the `held` ones, and return how many epochs ran."""
        for epoch in range(1, recipe.epochs + 1):
            batches = kept[recipe.order(self._classes[kept])].tensor_split(self.steps(len(kept)))
            self._module.train()
            losses = [
                self._step(recipe, batch)
                for batch in track(batches, f"Epoch {epoch} of {recipe.epochs}", len(batches))
            ]
            loss = float(torch.stack(losses).mean())
            if not math.isfinite(loss):
                raise RunError(
                    f"Training diverged in epoch {epoch}. Try another --recipe, or check --mean "
                    "and --std."
                )
            if len(held):
                loss, accuracy = self.evaluate(held)
                log.info("Held out: loss %.3f, accuracy %.1f%%", loss, 100 * accuracy)
            if recipe.is_done(loss):
                break
        return epoch

    def _step(self, recipe: Recipe, batch: torch.Tensor) -> torch.Tensor:
        pixels, classes = self._batch(batch)
        loss = nn.functional.cross_entropy(self._logits(recipe.augment(pixels)), classes)
        recipe.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._module.parameters(), 1.0)
        recipe.optimizer.step()
        recipe.after_step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, indices: torch.Tensor) -> tuple[float, float]:
        """Return the loss and the accuracy on those images."""
        self._module.eval()
        batches = (self._batch(indices[rows])[0] for rows in slices(len(indices), self._batch_size))
        logits = torch.cat([self._logits(pixels) for pixels in batches]).cpu()
        classes = self._classes[indices]
        loss = nn.functional.cross_entropy(logits, classes)
        return float(loss), float((logits.argmax(dim=1) == classes).double().mean())
