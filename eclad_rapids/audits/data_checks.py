"""Measuring what needs no model: twins, and the properties that predict a class alone."""

import numpy as np
import pandas as pd

from eclad_rapids.audits.predictors import cross_validate_predictors
from eclad_rapids.audits.session import Arrays, AuditSession, Measured, Picture
from eclad_rapids.checks import leakage
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.models.training_record import TrainingRecord
from eclad_rapids.sources import twins
from eclad_rapids.sources.previews import preview


def check_data(session: AuditSession, record: TrainingRecord) -> Measured:
    """Measure the data, from what the run has recorded of each image while it decoded it."""
    run, images = session.run, session.images
    if "twin_group" in run.store:
        groups, brightness = map(run.store.read, ("twin_group", "image_brightness"))
        are_too_alike = run.attributes["are_too_alike"]
    else:
        groups, are_too_alike, brightness = _scan(session)
    figures, examples = session.on_worker(leakage.twin_figures, groups)
    trained_on = None if record.trained_on is None else tuple(record.digests)
    is_seen = leakage.seen_in_training(run, groups, trained_on)
    details = {
        "twins": figures | {"are_too_alike": are_too_alike},
        "training": None if is_seen is None else leakage.training_figures(run, is_seen),
        "predictors": session.workers.call(cross_validate_predictors, groups, brightness),
    }
    pictures = [
        Picture(kind, images.names[position], preview(images, position))
        for kind, positions in examples.items()
        for position in positions
    ]
    arrays: Arrays = {"twin_group": (groups, ("run_image",))}
    if is_seen is not None:
        arrays["seen_in_training"] = (is_seen, ("run_image",))
    return Measured(details, arrays, pictures)


def _scan(session: AuditSession) -> tuple[np.ndarray, bool, np.ndarray]:
    """Read all the images of a run that an earlier release has made, which recorded no twins."""
    plan, everything = session.run.plan, pd.DataFrame({"image": range(session.run.plan.n_images)})
    parts = [everything[plan.rows(block)] for block in range(plan.n_blocks)]
    records = session.experiments.map("Reading all images", _looks, parts)
    found = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    groups, are_too_alike = session.workers.call(_find_twins, found["signature"])
    return groups, are_too_alike, found["brightness"]


def _looks(worker: ExperimentWorker, images: pd.DataFrame) -> Record:
    pixels = worker.decode(images["image"].to_numpy())
    with worker.device.computing():
        found = twins.looks_of(worker.device.send(pixels), worker.plan.preprocessing)
    return worker.device.download(found)


def _find_twins(worker: ExperimentWorker, signatures: np.ndarray) -> tuple[np.ndarray, bool]:
    with worker.device.computing():
        on_device = worker.upload(signatures)
    return twins.twin_groups(worker.store.read("image_digest"), on_device, worker.device)
