"""The five attribution maps, and how alike they are."""

import numpy as np
import torch
from captum import attr
from torch.nn.functional import normalize

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.execution.journal import Record
from eclad_rapids.scores.heads import Prediction
from eclad_rapids.scores.terms import ATTRIBUTIONS
from eclad_rapids.scores.worker import ScoreWorker


class ConsistencyWorker(ScoreWorker):
    """A score worker that compares the five methods' maps."""

    def _maps(self, inputs: torch.Tensor, prediction: Prediction) -> torch.Tensor:
        """Return the five methods' maps, summed over colour, as (image, method, y, x)."""
        explained, steps = self.explained, self.settings["steps"]
        output = {"additional_forward_args": (prediction.outputs, prediction.boxes)}
        inputs = inputs.requires_grad_()
        maps = [
            attr.IntegratedGradients(explained).attribute(
                inputs, n_steps=steps, internal_batch_size=self.batching.batch_size, **output
            ),
            attr.Saliency(explained).attribute(inputs, abs=False, **output),
            attr.InputXGradient(explained).attribute(inputs, **output),
            attr.Deconvolution(explained).attribute(inputs, **output),
            attr.GuidedBackprop(explained).attribute(inputs, **output),
        ]
        stacked = torch.stack(maps, dim=1).detach()
        return (stacked if self.settings["signed"] else stacked.abs()).sum(dim=2)

    def measure(
        self, inputs: torch.Tensor, prediction: Prediction, images: np.ndarray
    ) -> dict[str, torch.Tensor]:
        """Return the `maps`, and their `cosine`, which is also measured on `shuffled` pixels."""
        maps = self._maps(inputs, prediction)
        flat = maps.flatten(2)
        order = np.tile(np.arange(flat.shape[2]), (len(ATTRIBUTIONS), 1))
        rngs = (random_generator(self.settings["seed"], Stream.SHUFFLED_MAPS, i) for i in images)
        shuffles = np.stack([rng.permuted(order, axis=1) for rng in rngs])
        shuffled = flat.gather(2, torch.as_tensor(shuffles, device=flat.device))
        peaks = flat.abs().amax(dim=2).clamp(min=1e-38)[..., None, None]
        return {"maps": maps / peaks, "cosine": cosines(flat), "shuffled": cosines(shuffled)}


def cosines(maps: torch.Tensor) -> torch.Tensor:
    """Return the cosine between each two methods' maps, as (image, method, method).

    `maps` is (image, method, pixel). A map of zeros has a cosine of 0 with every map.
    """
    unit = normalize(maps.double(), dim=2, eps=1e-300)
    return unit @ unit.mT


def mean_over_pairs(matrices: np.ndarray) -> np.ndarray:
    """Average the entries above the diagonal of each square matrix."""
    return matrices[(..., *np.triu_indices(matrices.shape[-1], 1))].mean(axis=-1)


def compare_block(worker: ConsistencyWorker, block: int, model: int) -> Record:
    """Store one block's maps at `model` along that axis of the store, and return their cosines."""
    n = len(ATTRIBUTIONS)
    shapes = {"maps": (n, *worker.settings["size"]), "cosine": (n, n), "shuffled": (n, n)}
    record = worker.measure_block(block, shapes)
    maps = record.pop("maps")[None]
    worker.store.write("maps", maps, slice(model, model + 1), worker.rows(block))
    return record
