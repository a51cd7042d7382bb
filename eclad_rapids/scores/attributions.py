"""The five attribution maps, and how alike they are."""

import numpy as np
import torch
from captum import attr
from torch.nn.functional import normalize

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.execution.journal import Record
from eclad_rapids.models.heads import Prediction
from eclad_rapids.scores.explained_model import ExplainedModel
from eclad_rapids.scores.results import ATTRIBUTIONS
from eclad_rapids.scores.worker import ScoreWorker


def attribution_maps(
    explained: ExplainedModel,
    inputs: torch.Tensor,
    prediction: Prediction,
    steps: int,
    batch_size: int,
    signed: bool,
) -> torch.Tensor:
    """Return the five methods' maps, summed over colour, as (image, method, y, x)."""
    explained_output = {"additional_forward_args": (prediction.outputs, prediction.boxes)}
    inputs = inputs.requires_grad_()
    maps = [
        attr.IntegratedGradients(explained).attribute(
            inputs, n_steps=steps, internal_batch_size=batch_size, **explained_output
        ),
        attr.Saliency(explained).attribute(inputs, abs=False, **explained_output),
        attr.InputXGradient(explained).attribute(inputs, **explained_output),
        attr.Deconvolution(explained).attribute(inputs, **explained_output),
        attr.GuidedBackprop(explained).attribute(inputs, **explained_output),
    ]
    stacked = torch.stack(maps, dim=1).detach()
    return (stacked if signed else stacked.abs()).sum(dim=2)


def cosines(maps: torch.Tensor) -> torch.Tensor:
    """Return the cosine between each two methods' maps, as (image, method, method).

    `maps` is (image, method, pixel). A map of zeros has a cosine of 0 with every map.
    """
    unit = normalize(maps.double(), dim=2, eps=1e-300)
    return unit @ unit.mT


def mean_over_pairs(matrices: np.ndarray) -> np.ndarray:
    """Average the entries above the diagonal of each square matrix."""
    return matrices[(..., *np.triu_indices(matrices.shape[-1], 1))].mean(axis=-1)


def compare_block(worker: ScoreWorker, block: int, model: int) -> Record:
    """Store one block's maps, and return their cosines, also with the pixels shuffled.

    `model` is the model's place along the store's `model` axis.
    """
    settings = worker.settings
    n_methods = len(ATTRIBUTIONS)

    def measure(
        inputs: torch.Tensor, prediction: Prediction, images: np.ndarray
    ) -> dict[str, torch.Tensor]:
        maps = attribution_maps(
            worker.explained,
            inputs,
            prediction,
            steps=settings["steps"],
            batch_size=worker.batching.batch_size,
            signed=settings["signed"],
        )
        flat = maps.flatten(2)
        pixel_order = np.tile(np.arange(flat.shape[2]), (n_methods, 1))
        shuffles = [
            random_generator(settings["seed"], Stream.SHUFFLED_MAPS, i).permuted(
                pixel_order, axis=1
            )
            for i in images
        ]
        shuffled = flat.gather(2, torch.as_tensor(np.stack(shuffles), device=flat.device))
        peaks = flat.abs().amax(dim=2).clamp(min=1e-38)[..., None, None]
        return {"maps": maps / peaks, "cosine": cosines(flat), "shuffled": cosines(shuffled)}

    square = (n_methods, n_methods)
    shapes = {"maps": (n_methods, *settings["size"]), "cosine": square, "shuffled": square}
    record = dict(worker.measure_block(block, measure, shapes))
    worker.store.write(
        "maps", record.pop("maps")[None], slice(model, model + 1), worker.rows(block)
    )
    return record
