"""Drawing a pair's variants for a page, from previews in the images' true colours."""

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.patterns import of_length_one
from eclad_rapids.experiments.trials import NO_IMAGE, ROLES
from eclad_rapids.experiments.variants import edited_variants
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.images.previews import preview


def draw_pair(worker: ExperimentWorker, pairs: pd.DataFrame) -> Record:
    """Return the uint8 `pixels` of one pair's variants, and the `mask` of its region if any."""
    (pair,) = pairs.itertuples()
    roles = [pair.image if image == NO_IMAGE else image for image in pairs[ROLES].iloc[0]]
    previews = {image: preview(worker.images, image) for image in set(roles)}
    place = worker.places(pairs)
    with worker.device.computing():
        images = worker.upload(np.stack([previews[image] for image in roles])[:, None]).float()
        where = None if place is None else _resized(place(slice(1)), images.shape[2:4])
        is_contested = worker.upload(pairs["is_contested"].to_numpy())
        made = edited_variants(worker.edits[pair.edit], images, where, is_contested)
        shown = [images[0], *made[:2], *([images[1], *made[2:]] if len(made) > 2 else ())]
        drawn = {"pixels": torch.cat(shown).round().byte()}
        if where is not None and where.dtype == torch.bool:
            drawn["mask"] = where[0, 0].byte()
    return worker.device.download(drawn)


def _resized(where: torch.Tensor, size: torch.Size) -> torch.Tensor:
    """Resize a pair's three masks, or its pattern."""
    if where.dtype == torch.bool:
        return functional.interpolate(where.float(), size, mode="nearest-exact") > 0
    planes = functional.interpolate(where.permute(0, 3, 1, 2), size, mode="nearest-exact")
    return of_length_one(planes.permute(0, 2, 3, 1))
