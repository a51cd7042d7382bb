"""The one loop that runs a model on edited images, in full batches and on the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.edit import ASKED_IN_PLACE
from eclad_rapids.experiments.editors import editor
from eclad_rapids.experiments.trials import NO_IMAGE, VARIANTS, images_by_role
from eclad_rapids.models.network import Network
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.spatial import SpatialHead

if TYPE_CHECKING:
    from eclad_rapids.experiments.worker import ExperimentWorker

_UNEDITED, _EDITED = [0, 3], [1, 2, 4, 5]  # positions among the `VARIANTS`


def answers_to(
    network: Network,
    pieces: Iterable[torch.Tensor],
    batch_size: int,
    read: Callable[[torch.Tensor, slice], torch.Tensor],
) -> torch.Tensor:
    """Run a model on (image, y, x, channel) pieces of any lengths, and return a row for each image.

    `read` makes the rows from a batch's logits and its place among all the images. The pieces are
    drawn as they are needed, so that only about one batch of edits exists at a time.
    """
    rows, start = [], 0
    for batch in _full_batches(pieces, batch_size):
        rows.append(read(network.logits(batch), slice(start, start := start + len(batch))))
    return torch.cat(rows)


def _full_batches(pieces: Iterable[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    waiting: torch.Tensor | None = None
    for piece in pieces:
        waiting = piece.float() if waiting is None else torch.cat([waiting, piece.float()])
        while waiting is not None and len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[size:] if len(waiting) > size else None
    if waiting is not None:
        yield waiting


def run_trials(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Record:
    """Edit some pairs and run the model. Return the `odds` and `wins` that `Trials` holds.

    An unedited image is run once, however many of the edits start from it.
    """
    is_in_place = pairs["edit"].isin(ASKED_IN_PLACE).to_numpy()
    if worker.plan.task.is_spatial and 0 < is_in_place.sum() < len(pairs):  # They are read apart.
        order = np.argsort(np.argsort(is_in_place, kind="stable"))
        parts = [run_trials(worker, pairs[flags]) for flags in (~is_in_place, is_in_place)]
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    roles, has_donor = images_by_role(pairs), pairs["donor"].to_numpy() != NO_IMAGE
    needed, rows = np.unique(roles, return_inverse=True)
    rows, outputs = rows.reshape(roles.shape), pairs["output"].to_numpy()
    starts = np.column_stack([rows[:, :2].ravel(), outputs.repeat(2)])
    unedited, of_start = np.unique(starts, axis=0, return_inverse=True)
    by_edit = pairs.groupby("edit", sort=False).indices
    pixels = worker.pixels(needed)
    editors = {key: editor(worker, pairs.iloc[chosen]) for key, chosen in by_edit.items()}

    # Each pair's variants, as positions among the images that the model is shown.
    shown = np.zeros((len(pairs), len(VARIANTS)), int)
    shown[:, _UNEDITED], asked = of_start.reshape(-1, 2), [unedited[:, 1]]
    for chosen in by_edit.values():
        columns = _EDITED if has_donor[chosen[0]] else _EDITED[:2]
        numbers = np.arange(len(chosen) * len(columns)).reshape(len(chosen), -1)
        shown[np.ix_(chosen, columns)] = sum(map(len, asked)) + numbers
        asked.append(outputs[chosen].repeat(len(columns)))

    def pieces(size: int) -> Iterator[torch.Tensor]:
        yield from (pixels[part] for part in worker.upload(unedited[:, 0]).split(size))
        for key, chosen in by_edit.items():
            here = worker.upload(rows[chosen])
            for part in slices(len(chosen), size):
                yield torch.stack(editors[key](pixels[here[part].T], part), dim=1).flatten(0, 1)

    def run() -> torch.Tensor:
        size, network = worker.batching.batch_size, worker.engine.network
        wanted, in_place = worker.upload(np.concatenate(asked)), bool(is_in_place.all())

        def read(logits: torch.Tensor, part: slice) -> torch.Tensor:
            return _read(network.head, logits, wanted[part], in_place=in_place)

        return _by_variant(answers_to(network, pieces(size), size, read), worker.upload(shown))

    found = worker.download(worker.batching.retrying(run))
    odds, wins = found[..., 0].astype(np.float32), found[..., 1] > 0
    odds[~has_donor, 3:], wins[~has_donor, 3:] = np.nan, False
    return {"odds": odds, "wins": wins}


def _read(
    head: Head, logits: torch.Tensor, outputs: torch.Tensor, *, in_place: bool
) -> torch.Tensor:
    """Return (image, 2) rows of an output's odds and whether it wins, or (image, y, x) odds."""
    if in_place and isinstance(head, SpatialHead):
        return head.odds_map(logits, outputs)
    odds = head.odds(logits, outputs)
    return torch.stack([odds, head.gives(logits, outputs).to(odds)], dim=1)


def _by_variant(answers: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
    """Return the (pair, variant, 2) odds and wins, from the rows that `_read` has made.

    A segmenter or a detector is asked only about the place in which it finds the class in the
    pair's first image.
    """
    if answers.ndim == 2:
        return answers[shown]
    maps = answers[shown]
    place = maps[:, :1] > 0
    odds = maps.where(place, 0).sum(dim=(2, 3)) / place.sum(dim=(2, 3)).clamp(min=1)
    return torch.stack([odds, (odds > 0).to(odds)], dim=2)
