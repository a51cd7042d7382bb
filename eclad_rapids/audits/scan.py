"""Reading every image once, for the checks of the data. An interrupted scan resumes."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids.audits.session import AuditSession, Picture
from eclad_rapids.audits.worker import SCAN_STAGE, AuditWorker
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.execution.pools import BlockRunner
from eclad_rapids.images import twins
from eclad_rapids.images.previews import preview
from eclad_rapids.runs.stored_run import StoredRun


def _scan_folder(run: StoredRun) -> Path:
    path = run.path.resolve()
    return path.with_name(f".scan-{path.name}")


def scan_journal(run: StoredRun) -> Journal:
    """Return the scan's journal. It lies beside the store, which must stay whole meanwhile."""
    return Journal(_scan_folder(run) / run.store.identity[:16])


def discard_scan(run: StoredRun) -> None:
    shutil.rmtree(_scan_folder(run), ignore_errors=True)


def scan_images(session: AuditSession) -> None:
    """Fill the journal, from which `AuditWorker.scanned` reads."""
    journal = scan_journal(session.run)
    journal.forget_damaged(journal.damaged())
    runner = BlockRunner(session.workers, journal, session.run.plan.n_blocks)
    runner.run(SCAN_STAGE, "Reading all images", _scan_block)


def _scan_block(worker: AuditWorker, block: int) -> Record:
    positions = np.arange(worker.plan.n_images)[worker.plan.rows(block)]
    pixels = worker.pixels(positions)
    return {
        "signature": twins.signatures(pixels),
        "brightness": np.array([float(image.float().mean()) for image in pixels]),
        "format": np.array(list(worker.device.threads.map(worker.images.file_format, positions))),
    }


def find_twins(session: AuditSession) -> tuple[np.ndarray, bool]:
    """Return the `twin_groups` of the scanned images."""
    near = session.map("Looking for twins", _near_copies, range(twins.ORDERS))
    return session.on_worker(_join_twins, near)


def _join_twins(run: StoredRun, near: list[np.ndarray]) -> tuple[np.ndarray, bool]:
    return twins.twin_groups(run.store.read("image_digest"), near)


def _near_copies(worker: AuditWorker, order: int) -> np.ndarray:
    return twins.near_copies(worker.scanned["signature"], order)


def twin_pictures(session: AuditSession, examples: dict[str, Any]) -> list[Picture]:
    """Draw some pairs of twins. `examples` has their positions, by the kind of finding."""
    images = session.images
    return [
        Picture(kind, images.names[position], preview(images, position))
        for kind, positions in examples.items()
        for position in positions
    ]
