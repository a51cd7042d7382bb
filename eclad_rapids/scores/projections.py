"""Layer attributions, multiplied with the concept examples' activations.

A concept activation vector (CAV) is a weighted sum of examples. So an attribution's product with
any CAV follows from its products with the examples, and no image's attribution has to be kept or to
leave its worker.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from captum import attr
from torch import nn
from torch.nn.functional import normalize

from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.models.layer_choice import choose_layers
from eclad_rapids.models.layers import Layer
from eclad_rapids.scores.heads import Prediction
from eclad_rapids.scores.worker import ScoreWorker, require_finite

VIEWS = ("whole", "pooled over positions")
_MAX_BLOCK_CONVOLUTIONS = 4


def fairness_layers(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None
) -> tuple[Layer, ...]:
    """Return the named layers, or else the convolutions of the backbone's last block."""
    convolutions = [
        layer.name
        for layer in layers
        if isinstance(module.get_submodule(layer.module), nn.Conv2d)
        and layer.name == layer.module
        and not layer.name.startswith("backbone.fpn.")
    ]
    if names is not None or len(convolutions) < 2:
        chosen = choose_layers(module, layers, names)
        if repeated := [layer.module for layer in chosen if layer.name != layer.module]:
            raise InputError(
                f"Captum cannot tell the calls of {repeated[0]} apart. Give --layers that are "
                "called once."
            )
        return chosen
    # Go up from the last convolution to the smallest module that holds at least two.
    block = convolutions[-1]
    found = [block]
    while len(found) < 2:
        block = block.rpartition(".")[0]
        found = [name for name in convolutions if not block or name.startswith(f"{block}.")]
    if not block or len(found) > _MAX_BLOCK_CONVOLUTIONS:
        found = found[-2:]  # The last convolutions are in no block of their own.
    return choose_layers(module, layers, found)


def _views(layer: Layer, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a layer's output as one (image, feature) matrix for each of `VIEWS`."""
    grid = layer.as_grid(main_tensor(output))
    return grid.flatten(1), grid.mean(dim=(1, 2))


class FairnessWorker(ScoreWorker):
    """A score worker that also holds the concept examples' activations at the chosen layers."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        assert self.shared.concept_examples is not None
        self.concepts = self.shared.concept_examples
        self.layers = [self.explained.model.get_submodule(x.module) for x in self.shared.layers]

    def views(self, outputs: Sequence[Any]) -> list[torch.Tensor]:
        """Return the views of the layers' outputs in one list, ordered by layer, then by view."""
        pairs = zip(self.shared.layers, outputs, strict=True)
        return [view for layer, output in pairs for view in _views(layer, output)]

    @cached_property
    def examples(self) -> list[torch.Tensor]:
        """The views of the examples' centred activations."""
        return self.batching.retrying(self._embed)

    def _embed(self) -> list[torch.Tensor]:
        concepts = self.concepts
        parts = []
        tap = attr.LayerActivation(self.explained.logits, self.layers)
        for rows in slices(len(concepts), self.batching.batch_size):
            pixels = concepts.read_many(range(len(concepts))[rows], self.device).pixels
            parts.append(self.views(tap.attribute(self.inputs(pixels))))
        joined = [require_finite(torch.cat(p), "The activations") for p in zip(*parts, strict=True)]
        return [view.sub_(view.mean(dim=0)) for view in joined]

    def attributions(self, inputs: torch.Tensor, prediction: Prediction) -> list[torch.Tensor]:
        """Return the attributions at each layer.

        They are not multiplied by the activations, so that a product with a CAV is a derivative.
        """
        explained_output = {"additional_forward_args": (prediction.outputs, prediction.boxes)}
        if self.settings["attribution"] == "gradient":
            method = attr.LayerGradientXActivation(
                self.explained, self.layers, multiply_by_inputs=False
            )
            return method.attribute(
                inputs, grad_kwargs={"materialize_grads": True}, **explained_output
            )
        return [
            attr.LayerIntegratedGradients(
                self.explained, layer, multiply_by_inputs=False
            ).attribute(
                inputs,
                n_steps=self.settings["steps"],
                internal_batch_size=self.batching.batch_size,
                **explained_output,
            )
            for layer in self.layers
        ]

    @torch.no_grad()
    def answers_when_shifted(
        self, inputs: torch.Tensor, prediction: Prediction, images: np.ndarray
    ) -> torch.Tensor:
        """Say whether the explained output wins if a layer is moved towards one concept.

        The result is (image, layer, concept). Each image takes one example of every concept, and is
        moved by how far one of those differs from the others.
        """
        concept_of = self.concepts.classes
        members = [np.flatnonzero(concept_of == k) for k in range(concept_of.max() + 1)]
        drawn = self.device.send(torch.tensor(np.stack([m[images % len(m)] for m in members])))
        found = []
        wholes = self.examples[:: len(VIEWS)]
        for layer, module, examples in zip(self.shared.layers, self.layers, wholes, strict=True):
            total = sum(examples[rows] for rows in drawn)
            for rows in drawn:
                shift = examples[rows] - (total - examples[rows]) / (len(members) - 1)
                with module.register_forward_hook(partial(_add, layer, shift)):
                    logits = self.explained.logits(inputs.clone(), prediction.boxes)
                found.append(self.explained.head.gives(logits, prediction.outputs))
        return torch.stack(found, dim=1).unflatten(1, (-1, len(members))).float()

    def measure(
        self, inputs: torch.Tensor, prediction: Prediction, images: np.ndarray
    ) -> dict[str, torch.Tensor]:
        """Return the unit attributions' `products` with the examples, and the `shifted` answers."""
        pairs = zip(self.views(self.attributions(inputs, prediction)), self.examples, strict=True)
        products = [normalize(view, dim=1, eps=1e-30).to(x.dtype) @ x.T for view, x in pairs]
        return {
            "products": torch.stack(products, dim=1).unflatten(1, (-1, len(VIEWS))),
            "shifted": self.answers_when_shifted(inputs, prediction, images),
        }


def _add(layer: Layer, shift: torch.Tensor, _module: nn.Module, _inputs: Any, output: Any) -> None:
    grid = layer.as_grid(main_tensor(output))
    grid += shift.view(grid.shape)


def project_block(worker: FairnessWorker, block: int, _model: int) -> Record:
    """Return the products of one block's unit-length attributions with the concept examples."""
    with worker.differentiating():
        examples = worker.examples
        # The first block's record also carries what the CAVs are trained on.
        grams = [(x @ x.T).double().cpu().numpy() for x in examples] if block == 0 else []
    shape = (len(worker.layers), len(VIEWS), len(examples[0]))
    by_concept = (len(worker.layers), len(worker.concepts.class_names))
    record = worker.measure_block(block, {"products": shape, "shifted": by_concept})
    return {**record, "gram": np.stack(grams).reshape(*shape, -1)} if grams else record
