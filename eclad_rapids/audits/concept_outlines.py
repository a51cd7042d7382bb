"""Reading the concepts' outlines, so that they can be named and joined as things are."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from eclad_rapids.audits.session import AuditSession
from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record, joined
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.filling import on_grid
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.runs.regions import masks_of, union_of
from eclad_rapids.runs.summary import is_present
from eclad_rapids.runs.things import UNKNOWN, Outlines, Thing, packed

_VIEWS, _ROWS_PER_TASK = 12, 256


def concepts_as_things(session: AuditSession) -> list[Thing]:
    """Outline each concept in its first images. Its id is its number."""
    views, summary = session.workers.call(_first_views), session.run.summary
    outlines = _outlines_in(session, views)
    return [
        Thing(
            kind=CONCEPT,
            target=summary.class_to_test(concept),
            role=UNKNOWN,
            outlines=found,
            searched=found.images,
            id=str(concept),
        )
        for concept, found in outlines.items()
    ]


def _first_views(worker: ExperimentWorker) -> pd.DataFrame:
    """List the first images that hold each `concept`. Those that are given its class go first."""
    run, table = worker.run, pd.DataFrame({"concept": [], "image": [], "rank": []}, dtype=int)
    classes = np.array(list(map(run.summary.class_to_test, range(run.n_concepts))), int)
    for rows, areas in run.areas():
        entries = areas.tocoo()
        is_kept = is_present(entries.data, run.plan)
        images, found = entries.row[is_kept].astype(int) + rows.start, entries.col[is_kept]
        if is_kept.any():
            is_other = worker.given[images, classes[found]] == 0
            rank = worker.draw.rank[images] + run.plan.n_images * is_other
            new = pd.DataFrame({"concept": found.astype(int), "image": images, "rank": rank})
            table = pd.concat([table, new[np.isfinite(rank)]]).sort_values("rank", kind="stable")
            table = table.groupby("concept").head(_VIEWS)
    return table[["concept", "image"]]


def _outlines_in(session: AuditSession, views: pd.DataFrame) -> dict[int, Outlines]:
    """Return each `concept`'s outlines in the images that a table lists for it."""
    views = views.sort_values(["image", "concept"], ignore_index=True)
    parts = [views[rows] for rows in slices(len(views), _ROWS_PER_TASK)]
    found = joined(session.experiments.map("Reading outlines", read_outlines, parts))
    return {
        concept: Outlines(views["image"].to_numpy()[rows], found["outline"][rows])
        for concept, rows in views.groupby("concept").indices.items()
    }


def read_outlines(worker: ExperimentWorker, views: pd.DataFrame) -> Record:
    by_image, rows = views.groupby("image")["concept"].agg(list), []
    for image, regions in worker.run.regions_of(by_image.index.to_numpy()):
        rows.append(packed(_on_grid(masks_of(regions, by_image[image]))))
    return {"outline": np.concatenate(rows)}


def union_in(session: AuditSession, concepts: Sequence[int], images: np.ndarray) -> Outlines:
    """Return where any of some concepts is, in some sorted images."""
    if not (len(concepts) and len(images)):
        return Outlines.joined([])
    return Outlines.joined(session.by_block("Reading outlines", _union, images, images, concepts))


def _union(
    worker: ExperimentWorker, block: int, images: np.ndarray, concepts: list[int]
) -> Outlines:
    here = worker.in_block(block, images)
    masks = np.stack([union_of(regions, np.array(concepts)) for regions in worker.regions(here)])
    return Outlines.of(here, _on_grid(masks))


def _on_grid(masks: np.ndarray) -> np.ndarray:
    return on_grid(torch.from_numpy(masks)).numpy()
