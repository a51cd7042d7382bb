"""The evidence method's steps for a handful of images. Extraction and `explain` share them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids.backend.device import slices
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.methods.base.engine import (
    BaseEngine,
    matrices_for,
    require_finite_gradients,
)
from eclad_rapids.methods.evidence import maps, regions
from eclad_rapids.methods.evidence.outlines import Outliner
from eclad_rapids.methods.evidence.reference import Moments
from eclad_rapids.methods.evidence.traits import MAX_REGIONS
from eclad_rapids.sources.padding import extents_of, is_padding, mirrored
from eclad_rapids.tasks.head import NO_CLASS

Reference = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's mean and spread on the device, as (reference, y, x, channel)."""


class Engine(BaseEngine):
    """The network, and the steps from its gradients to described regions, on one device."""

    @cached_property
    def _upsamplers(self) -> list[maps.Upsampler]:
        return [
            (self._tensor(matrices.y).float(), self._tensor(matrices.x).float())
            for matrices in matrices_for(self.plan)
        ]

    @cached_property
    def _outliner(self) -> Outliner:
        plan = self.plan
        layer = plan.layers[plan.coarsest_layer]
        cell = (plan.n_pixels / (layer.height * layer.width)) ** 0.5
        return Outliner(plan.preprocessing.size, cell, self.device)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device.torch)

    @retry_on_out_of_memory
    def upload_reference(self, arrays: Mapping[str, np.ndarray]) -> Reference:
        """Move the arrays that `measure_reference` returned to the device."""
        return [
            (self._tensor(arrays[f"mean_{i}"]), self._tensor(arrays[f"spread_{i}"]))
            for i in range(len(self.plan.layers))
        ]

    @retry_on_out_of_memory
    def measure_reference(self, pixels: torch.Tensor, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each layer's `mean_i` and `spread_i`, and the coarsest layer's `cells`.

        `weights` is (reference, image).
        """
        moments: list[Moments] = []
        cells = []
        for rows in slices(len(pixels), self.batching.batch_size):
            forward = self.network.forward(pixels[rows], differentiate=False)
            self.checked_predictions(forward)
            layers = [layer.float() for layer in forward.activations]
            moments = moments or [Moments(layer[0], len(weights)) for layer in layers]
            for sums, layer in zip(moments, layers, strict=True):
                sums.add(layer, self._tensor(weights[:, rows].astype(np.float32)))
            cells.append(layers[self.plan.coarsest_layer].cpu())
        found = {"cells": torch.cat(cells)}
        for i, sums in enumerate(moments):
            found[f"mean_{i}"], found[f"spread_{i}"] = sums.mean_and_spread()
        return {name: values.cpu().numpy() for name, values in found.items()}

    @retry_on_out_of_memory
    def given_classes(self, pixels: torch.Tensor) -> np.ndarray:
        """Say which classes the model gives some images, as booleans of shape (image, class)."""
        found, classes = [], np.arange(self.plan.n_classes)
        for rows in slices(len(pixels), self.batching.batch_size):
            given = self.network.forward(
                pixels[rows], differentiate=False, of_answers=self.plan.n_slots
            ).given
            assert given is not None
            found.append((given.cpu().numpy()[..., None] == classes).any(axis=1))
        return np.concatenate(found)

    @retry_on_out_of_memory
    def describe(self, pixels: torch.Tensor, reference: Reference) -> dict[str, torch.Tensor]:
        """Return the images' `outcomes` and their rows of `TRAITS.captured`, without waiting."""
        pixels = self.device.send(pixels)
        batches = [
            self._describe_batch(pixels[rows], reference)
            for rows in slices(len(pixels), self.batching.batch_size)
        ]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def checked(self, fetched: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the predictions in what `describe` gave. Raise if any value is not finite."""
        predicted = self.predictions(fetched["outcomes"])
        require_finite_gradients(fetched["evidence_peak"])
        return predicted

    def _describe_batch(
        self, pixels: torch.Tensor, reference: Reference
    ) -> dict[str, torch.Tensor]:
        n_slots = self.plan.n_slots
        forward = self.network.forward(
            pixels, differentiate=True, as_margin=True, of_answers=n_slots
        )
        assert forward.given is not None
        found = {"outcomes": self.outcomes(forward)}
        slots: list[dict[str, torch.Tensor]] = []
        for classes, gradients in zip(forward.given.unbind(1), forward.gradients, strict=True):
            is_last = len(slots) + 1 == forward.given.shape[1]
            if n_slots > 1 and (classes == NO_CLASS).any():
                arrays = self._describe_some(
                    pixels, forward.activations, gradients, reference, classes
                )
            else:
                layers = [
                    layer.to(torch.float32, copy=not is_last) for layer in forward.activations
                ]
                arrays = self._describe_class(pixels, layers, gradients, reference, classes)
            slots.append(arrays)
        return found | (slots[0] if n_slots == 1 else _side_by_side(slots, n_slots))

    def _describe_some(
        self,
        pixels: torch.Tensor,
        activations: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        reference: Reference,
        classes: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        """Run `_describe_class` on the images that have a class, and give the others zeros."""
        rows = (classes != NO_CLASS).nonzero()[:, 0]
        rows = rows if len(rows) else rows.new_zeros(1)  # That gives the arrays' shapes.
        layers = [layer.index_select(0, rows).float() for layer in activations]
        gradients = [layer.index_select(0, rows) for layer in gradients]
        some = self._describe_class(pixels[rows], layers, gradients, reference, classes[rows])
        return {
            name: values.new_zeros((len(pixels), *values.shape[1:])).index_copy_(0, rows, values)
            for name, values in some.items()
        } | {"evidence_class": classes}

    def _describe_class(
        self,
        pixels: torch.Tensor,
        deviations: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        reference: Reference,
        classes: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        """Find the evidence for one class in each image, and change the activations in place.

        An image with `NO_CLASS` has no gradient, and so no evidence.
        """
        found, classes = {"evidence_class": classes}, classes.clamp(min=0)
        coarsest = self.plan.coarsest_layer
        presence = maps.presence(deviations[coarsest], _of_classes(reference[coarsest][0], classes))
        surprises, pushes = self._compare(deviations, gradients, reference, classes)
        raw = maps.evidence_map(
            surprises, pushes, self._upsamplers, may_skip_layers=self.plan.task.is_spatial
        )
        # `checked` refuses values that are not finite, but only once they have been fetched.
        evidence, outlined = self._outlined(raw, pixels.nan_to_num(0))
        masks = regions.strongest_regions(outlined, evidence, self.device)
        found["evidence"] = (255 * evidence).round().to(torch.uint8)
        found["evidence_peak"] = maps.peaks(raw).flatten()
        measures = torch.stack([surprises[coarsest], presence], dim=-1)
        return found | self._measure_regions(masks, evidence, deviations, measures)

    def _outlined(self, raw: torch.Tensor, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the maps with a peak of 1, and their outlines. Padding is erased from `raw`."""
        if self.plan.preprocessing.fill is None:
            evidence = maps.unit_peak(raw).nan_to_num_(0)
            return evidence, self._outliner.outline(evidence, pixels)
        extents = extents_of(pixels, self.plan.preprocessing)
        padding = is_padding(extents, raw.shape[1:])
        evidence = maps.unit_peak(raw.masked_fill_(padding, 0)).nan_to_num_(0)
        # Beside its empty padding, all of an image would stand out.
        whole = mirrored(evidence[..., None], extents)[..., 0], mirrored(pixels, extents)
        return evidence, self._outliner.outline(*whole) & ~padding

    def _compare(
        self,
        activations: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        reference: Reference,
        classes: torch.Tensor,
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Subtract the reference's mean in place, and return each layer's surprise and push."""
        surprises, pushes = [], []
        for layer, gradient, (mean, spread) in zip(activations, gradients, reference, strict=True):
            step = max(1, self.device.slice_bytes // layer[0].nbytes)
            unusual, pushing = layer.new_empty((2, *layer.shape[:3]))
            for rows in slices(len(layer), step):
                deviations = layer[rows].sub_(_of_classes(mean, classes[rows]))
                unusual[rows] = maps.surprise(deviations, _of_classes(spread, classes[rows]))
                pushing[rows] = maps.push(deviations, gradient[rows])
            surprises.append(unusual)
            pushes.append(pushing)
        return surprises, pushes

    def _measure_regions(
        self,
        masks: torch.Tensor,
        evidence: torch.Tensor,
        deviations: Sequence[torch.Tensor],
        measures: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        """Return the `regions/` arrays, for (image, region, y, x) masks.

        `measures` holds the surprise and the presence of the coarsest layer's cells.
        """
        weights = masks * evidence[:, None]
        totals = weights.sum(dim=(2, 3))
        weights /= totals.clamp(min=1e-30)[..., None, None]
        on_cells = regions.on_cells(weights, self._upsamplers, self.device)
        pairs = zip(on_cells, deviations, strict=True)
        descriptors = torch.cat([own @ layer.flatten(1, 2) for own, layer in pairs], dim=2)
        surprises, presence = (on_cells[self.plan.coarsest_layer] @ measures.flatten(1, 2)).unbind(
            2
        )
        shares = totals / totals.sum(dim=1, keepdim=True).clamp(min=1e-30)
        numbers = torch.arange(1, masks.shape[1] + 1, dtype=torch.uint8, device=masks.device)
        missing = MAX_REGIONS - masks.shape[1]
        return {
            "regions/map": (masks * numbers[:, None, None]).amax(dim=1),
            "regions/share": functional.pad(shares, (0, missing)),
            "regions/surprise": functional.pad(surprises, (0, missing)),
            "regions/presence": functional.pad(presence, (0, missing)),
            "regions/descriptor": functional.pad(descriptors, (0, 0, 0, missing)),
        }


def _side_by_side(
    slots: Sequence[dict[str, torch.Tensor]], n_slots: int
) -> dict[str, torch.Tensor]:
    """Join the arrays of an image's classes, which each get `MAX_REGIONS` places for regions.

    Where the regions of two classes overlap, the pixels go to the surer class.
    """
    empty = {name: torch.zeros_like(values) for name, values in slots[0].items()}
    empty["evidence_class"] += NO_CLASS
    padded = [*slots, *[empty] * (n_slots - len(slots))]
    found = {"evidence": empty.pop("evidence"), "regions/map": empty.pop("regions/map")}
    for position, slot in reversed(list(enumerate(slots))):
        found["evidence"] = found["evidence"].maximum(slot["evidence"])
        numbers = slot["regions/map"] + position * MAX_REGIONS
        found["regions/map"] = numbers.where(slot["regions/map"] > 0, found["regions/map"])
    for name in empty:
        join = torch.cat if name.startswith("regions/") else torch.stack
        found[name] = join([slot[name] for slot in padded], dim=1)
    return found


def _of_classes(references: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return the reference of each image's class. A single one serves every class."""
    if len(references) == 1:
        return references
    if len(classes) == 1 and classes.is_cpu:  # A view spares the copy.
        return references[None, int(classes)]
    return references.index_select(0, classes)
