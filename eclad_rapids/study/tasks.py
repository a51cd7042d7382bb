"""The steps of a study, as workers run them.

Whatever a step makes is named after a digest of all that went into it. So a second run finds
finished work, and an edited study or dataset never finds stale work.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

from eclad_rapids._files import replacing
from eclad_rapids._progress import quiet
from eclad_rapids.api.extract import extract
from eclad_rapids.api.results.validation import Validation
from eclad_rapids.api.validate import validate
from eclad_rapids.errors import EcladError, first_line
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.sources.factory import open_source, root_of
from eclad_rapids.sources.file_names import files_below
from eclad_rapids.sources.manifests import is_manifest
from eclad_rapids.sources.masks import mask_folder
from eclad_rapids.study.definition import Cell, Dataset, Model
from eclad_rapids.synthetic.synthesize import synthesize
from eclad_rapids.training.train import REVISION, train

Result = dict[str, Any]


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _content_digest(folder: Path | None, pattern: str | None) -> str | None:
    """Return a digest of the files in a folder, or of a manifest and the images it lists."""
    if folder is None:
        return None
    if is_manifest(folder):
        listed = open_source(folder, pattern)
        names = [folder.read_text("utf-8"), *listed.names]
        return _digest(names, [listed.digest(index) for index in range(len(listed))])
    names = sorted(files_below(folder))
    return _digest(
        [(name, hashlib.sha256((folder / name).read_bytes()).hexdigest()) for name in names]
    )


def dataset_key(dataset: Dataset) -> str:
    """Return a digest of a dataset's options and of its images, masks and textures."""
    textures = (dataset.synth or {}).get("textures")
    root = dataset.folder and root_of(dataset.folder, dataset.pattern)
    masks = None if root is None else mask_folder(dataset.ground_truth.get("masks"), root)
    folders = dict.fromkeys((dataset.folder, masks, textures))
    return _digest(
        dataset.synth,
        dataset.pattern,
        [_content_digest(folder, dataset.pattern) for folder in folders],
    )


def _slug(*words: object) -> str:
    """Join words into a name that is safe for a file."""
    return "-".join(re.sub(r"[^A-Za-z0-9_.]+", "_", str(word))[:30] for word in words)


@dataclass(frozen=True)
class Layout:
    """The names and paths of a study's files."""

    out: Path
    dataset_keys: Mapping[str, str]

    def name(self, step: Dataset | Model | Cell) -> str:
        """Return a readable name for a step, ending in a digest of its inputs."""
        if isinstance(step, Dataset):
            return _slug(step.name, self.dataset_keys[step.name])
        if isinstance(step, Model):
            file = Path(step.source.rpartition(":")[0])
            code = file.read_bytes() if file.is_file() else None
            key = _digest(self.name(step.dataset), step.name, code, step.options, REVISION)
            return _slug(step.dataset.name, Path(step.name).name, step.seed, key)
        model = step.model
        key = _digest(self.name(model), step.extract)
        return _slug(
            model.dataset.name, Path(model.name).name, model.seed, step.method, step.variant, key
        )

    def record(self, step: Dataset | Model | Cell) -> Path:
        """Return the path of the JSON file that holds a finished step's result."""
        suffix = f"-{_digest(step.validate)}" if isinstance(step, Cell) else ""
        return self.out / "records" / f"{self.name(step)}{suffix}.json"

    def drawn(self, dataset: Dataset) -> Path:
        """Return the folder that a synthetic dataset is drawn into."""
        return self.out / "data" / self.name(dataset)

    def images(self, dataset: Dataset) -> Path:
        return dataset.folder or self.drawn(dataset) / "train"

    def weights(self, model: Model) -> Path:
        return self.out / "models" / f"{self.name(model)}.safetensors"

    def store(self, cell: Cell) -> Path:
        return self.out / "runs" / f"{self.name(cell)}.zarr"

    def product(self, step: Dataset | Model | Cell) -> Path:
        """Return the path of what a step makes: images, weights or a store."""
        if isinstance(step, Dataset):
            return self.images(step)
        return self.weights(step) if isinstance(step, Model) else self.store(step)


class StudyWorker(Worker):
    """A worker that does one step of a study at a time. Its job's `extra` is the `Layout`."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.layout: Layout = job.extra
        # Steps must not overlap: they seed torch's global generator, and they are timed.
        self.busy = threading.Lock()


def attempt(worker: StudyWorker, work: Callable[[StudyWorker, Any], Result], step: Any) -> Result:
    """Do a step and record its result, or else give the `error` that stopped it."""
    try:
        with worker.busy, quiet():
            result = work(worker, step)
    except EcladError as error:
        return {"error": str(error)}
    except Exception as error:  # One cell's failure must not cost the rest of the grid.
        return {"error": f"{type(error).__name__}: {first_line(error)}"}
    with replacing(worker.layout.record(step)) as partial:
        partial.write_text(json.dumps(result), encoding="utf-8")
    return result


def draw(worker: StudyWorker, dataset: Dataset) -> Result:
    """Draw a dataset if it is synthetic."""
    if dataset.synth is not None:
        synthesize(out=worker.layout.drawn(dataset), **dataset.synth)
    return {}


def learn(worker: StudyWorker, model: Model) -> Result:
    """Train a model, and return its held-out accuracy."""
    result = train(
        model.source,
        worker.layout.images(model.dataset),
        out=worker.layout.weights(model),
        pattern=model.dataset.pattern,
        seed=model.seed,
        device=cast(DeviceName, worker.device.kind),
        overwrite=True,
        **model.options,
    )
    return {"held_out_accuracy": result.held_out_accuracy}


def evaluate(worker: StudyWorker, cell: Cell) -> Result:
    """Extract and validate one cell's concepts, and return its scores."""
    layout, model = worker.layout, cell.model
    on_this_worker: dict[str, Any] = {"device": worker.device.kind, "workers": 0}
    defaults = dict(on_this_worker)
    defaults |= {"test_concepts": False}  # A study scores them against masks.
    if traits_of(cell.method).uses_lads:
        # A grid's LADs would fill a disk, and nothing in a study reads them.
        defaults["descriptors"] = "recompute"
    run = extract(
        model.source,
        layout.images(model.dataset),
        out=layout.store(cell),
        weights=layout.weights(model),
        method=cell.method,
        pattern=model.dataset.pattern,
        seed=model.seed,
        **(defaults | cell.extract),
    )
    scores = _scores(validate(run, **(on_this_worker | cell.validate)))
    return {"accuracy": run.accuracy, **scores, "seconds": sum(run.attributes["seconds"].values())}


def _scores(validation: Validation) -> Result:
    """Return a validation's columns for the study's table."""
    concepts = validation.concepts
    near = concepts[concepts["dst_pixels"] < validation.per_pixel.threshold]
    result = {
        "concepts": len(concepts),
        "top_primitive": concepts["primitive_pixels"].iloc[0],
        "top_aligned": bool(concepts["aligned_pixels"].iloc[0]),
        "primitives_found": int(near["primitive_pixels"].nunique()),
    }
    for suffix, scores in (("_pixels", validation.per_pixel), ("", validation.summed)):
        result |= {k + suffix: v for k, v in asdict(scores).items() if k != "threshold"}
    return result
