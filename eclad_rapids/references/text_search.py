"""Scoring a run's images by how well some words fit them."""

import hashlib
import json
import shutil
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.options.reviews import FindOptions
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.references.files import HOW_TO_GET, find_references
from eclad_rapids.references.networks import SIDE, References, as_photographs
from eclad_rapids.references.vocabulary import phrase
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.previews import preview
from eclad_rapids.store.locks import hidden_sibling

_IMAGES_PER_TASK = 64


class _Reader(Worker):
    """Runs the reference on a finished run's images."""

    @cached_property
    def references(self) -> References:
        return References(self.job.extra, self.batching)


def text_scores(run: StoredRun, options: FindOptions, wanted: np.ndarray) -> np.ndarray:
    """Return each `wanted` image's cosine with the words of `--text`, and NaN for the others.

    The images' meanings stay beside the store, so only the first search has to read the images.
    """
    words = phrase(options.text)
    try:
        files = find_references(options.references)
    except RunError as error:
        raise RunError(f"{error} {HOW_TO_GET}") from error
    if files is None:
        raise InputError("--text needs the reference networks. Give --references auto.")
    key = hashlib.sha256(json.dumps([run.store.identity, files.fingerprint]).encode()).hexdigest()
    journal = Journal(hidden_sibling(run.path.resolve(), "meanings") / key[:16])
    for outdated in set(journal.folder.parent.glob("*")) - {journal.folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    tasks = np.unique(np.flatnonzero(wanted) // _IMAGES_PER_TASK).tolist()
    images = None
    if any(journal.get(str(task)) is None for task in tasks):
        images = replace(run.source(options.data), digests=run.store.read("image_digest"))
        images.require_all(np.flatnonzero(wanted))
    scores = np.full(run.plan.n_images, np.nan, np.float32)
    with open_pool(options) as pool:
        size = default_batch_size(pool.device, SIDE**2)
        job = Job(
            command="find",
            path=run.path,
            worker=_Reader,
            images=images,
            extra=files,
            batch_size=size,
        )
        with pool.session(job) as workers:
            meaning = workers.call(_meaning_of, words)
            found = track(workers.map(_score, tasks, journal, meaning), "Searching", len(tasks))
            for task, values in zip(tasks, found, strict=True):
                scores[task * _IMAGES_PER_TASK :][: len(values)] = values
    return scores


def _meaning_of(worker: _Reader, words: str) -> np.ndarray:
    return worker.references.phrase_meanings([words])[0]


def _score(worker: _Reader, task: int, journal: Journal, meaning: np.ndarray) -> np.ndarray:
    if (record := journal.get(str(task))) is None:
        images = range(len(worker.images))[task * _IMAGES_PER_TASK :][:_IMAGES_PER_TASK]
        previews = worker.device.threads.map(lambda image: preview(worker.images, image), images)
        pixels, references = torch.from_numpy(np.stack(list(previews))), worker.references
        with worker.device.computing():
            tokens = references.word_tokens(as_photographs(worker.device.send(pixels)))
            meanings = references.meanings(tokens).half()
        record = worker.device.download({"meanings": meanings})
        try:
            journal.save(str(task), record)
        except (OSError, InputError) as error:
            log.warning("The next search must read the images again: %s.", first_line(error))
    return record["meanings"] @ meaning
