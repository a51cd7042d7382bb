"""Validating a run against masks in files, and keeping the result in its store."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log, track
from eclad_rapids.backend.device import open_device
from eclad_rapids.errors import InputError, first_line, require_choice, require_range, some_of
from eclad_rapids.execution.choosing import open_pool
from eclad_rapids.execution.pools import Session
from eclad_rapids.images.decoding import digest
from eclad_rapids.images.masks import MASK_TYPES, MaskFiles, mask_folder, mask_type_of, match_masks
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.images.windows import WHY_UNKNOWN
from eclad_rapids.methods.plan import Plan
from eclad_rapids.methods.regions import as_masks, region_array
from eclad_rapids.methods.run import Run, as_run
from eclad_rapids.store.claiming import sole_writer
from eclad_rapids.store.group import Store
from eclad_rapids.validation.correctness import (
    Validation,
    assemble,
    choose_thresholds,
    conclude,
    require_known,
)
from eclad_rapids.validation.distances import MEASURES, Totals, add_totals, measure
from eclad_rapids.validation.synthetic import MANIFEST

_SECTION = "validation"


def validate(
    run: Run | StrPath,
    masks: StrPath | None = None,
    *,
    important: Collection[int] | None = None,
    mask_type: str = "auto",
    unmasked: Collection[str] = (),
    max_per_class: int | None = None,
    threshold: float | None = None,
    threshold_pixels: float | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
) -> Validation:
    """Score a run's concepts against ground-truth masks, replacing any earlier validation of it.

    The arguments are the options of `eclad validate`, which docs/validation.md describes.
    """
    require_choice("--mask-type", mask_type, MASK_TYPES)
    require_range("--max-per-class", max_per_class, 1)
    important = None if important is None else set(np.ravel(list(important)).tolist())
    with sole_writer(as_run(run).path.resolve()):
        run = as_run(run)
        thresholds = choose_thresholds(run._plan.preprocessing.size, threshold, threshold_pixels)
        job = _job(run, masks, [unmasked] if isinstance(unmasked, str) else unmasked, max_per_class)
        blocks = np.unique(job.images // run._plan.block_size).tolist()
        with open_pool(device, workers, scheduler) as pool, pool.session(job) as session:
            start = time.perf_counter()
            white, names, important = _ground_truth(session, blocks, job, mask_type, important)
            parts = session.map(_measure_block, blocks, white)
            totals = add_totals(track(parts, "Measuring distances", len(blocks)))
            details = {
                "masks": str(job.masks.folder),
                "mask_type": "labels" if white is None else "binary",
                "n_images": len(job.images),
                "distance_transform": session.call(_distance_library),
                "seconds": round(time.perf_counter() - start, 3),
            }
        result = conclude(totals, run.read("relative_importance"), important, names, thresholds)
        _write(Store.open_finished(run.path, writable=True), result, details)
    return result


def read_validation(run: Run | StrPath) -> Validation | None:
    """The validation that a run's store holds, if any."""
    run = as_run(run)
    details = run.attributes.get(_SECTION)
    if details is None:
        return None
    primitives = pd.DataFrame(details["primitives"]).set_index("primitive")
    means = {name: run.read(f"{_SECTION}/{name}") for name in MEASURES}
    thresholds = (details["summed"]["threshold"], details["per_pixel"]["threshold"])
    return assemble(primitives, means, run.read("relative_importance"), thresholds)


def _write(store: Store, result: Validation, details: dict[str, Any]) -> None:
    arrays = {
        name: (getattr(result, name).to_numpy(), ("primitive", "concept")) for name in MEASURES
    }
    scores = {"summed": asdict(result.summed), "per_pixel": asdict(result.per_pixel)}
    primitives = result.primitives.reset_index().to_dict("records")
    store.replace_section(_SECTION, arrays, details | scores | {"primitives": primitives})


@dataclass(frozen=True)
class _Job:
    store: Path
    images: np.ndarray  # sorted positions in the run
    masks: MaskFiles  # of those images
    overlaps = True

    @property
    def key(self) -> str:
        return f"{self.store}/{_SECTION}"

    def start(self, device: str) -> "_Worker":
        return _Worker(self, device)


def _job(run: Run, masks: StrPath | None, unmasked: Collection[str], limit: int | None) -> _Job:
    if unknown := set(unmasked) - set(run.class_names):
        raise InputError(f"--unmasked takes {some_of(run.class_names)}, not {some_of(unknown)}.")
    table, root = run.images, run.attributes["data"]["root"]
    folder = mask_folder(None if masks is None else Path(masks), root and Path(root))
    images = np.arange(len(table))
    if limit is not None:
        images = np.array(at_most_per_class(run.read("image_class"), limit, run.settings["seed"]))
    chosen = table.iloc[images]
    beside = set(table["name"]) if _holds_the_images(folder, run, table["name"]) else set()
    files = match_masks(folder, chosen["name"].tolist(), chosen["class"].tolist(), beside, unmasked)
    sizes, windows = (run.read(name)[images] for name in ("image_size", "image_window"))
    if np.isnan(windows).any():
        raise InputError(f"{WHY_UNKNOWN} Transform the masks yourself, and use `validate_masks`.")
    return _Job(run.path, images, MaskFiles(folder, files, sizes, windows))


def _holds_the_images(folder: Path, run: Run, names: Sequence[str]) -> bool:
    """Told by content, since the data may have moved since the run."""
    first = folder / names[0]
    return first.is_file() and digest(first.read_bytes()) == run.read("image_digest")[0]


class _Worker:
    def __init__(self, job: _Job, device: str) -> None:
        self.job = job
        self.store = Store(job.store)
        self.plan = Plan.from_attributes(self.store.attributes)
        self.device = open_device(device)

    def close(self) -> None:
        self.device.close()

    def chosen_in(self, block: int) -> range:
        """Positions in the job's own list of images."""
        rows = self.plan.rows(block)
        return range(*np.searchsorted(self.job.images, [rows.start, rows.stop]))


def _distance_library(worker: _Worker) -> str:
    return worker.device.distance_library


def _levels_in_block(worker: _Worker, block: int) -> set[int]:
    return set().union(*worker.device.threads.map(worker.job.masks.levels, worker.chosen_in(block)))


def _measure_block(worker: _Worker, block: int, white: int | None) -> Totals:
    plan, device, chosen = worker.plan, worker.device, worker.chosen_in(block)

    def read(index: int) -> np.ndarray:
        return worker.job.masks.read(index, plan.preprocessing.size, white)

    label_maps = np.stack(list(device.threads.map(read, chosen)))
    rows = plan.rows(block)
    regions = worker.store.read(region_array(worker.store), rows)
    regions = regions[worker.job.images[chosen] - rows.start]
    n_concepts = worker.store.array("relative_importance").shape[0]
    with device.computing():
        return measure(as_masks(device.from_host(regions), n_concepts), label_maps, device)


def _read_manifest(path: Path) -> tuple[dict[int, str], set[int]]:
    """The primitives' names, and the important ones."""
    try:
        primitives = json.loads(path.read_bytes())["primitives"]
        names = {int(entry["number"]): str(entry["name"]) for entry in primitives}
        if not all(isinstance(entry["important"], bool) for entry in primitives):
            raise ValueError('"important" must be true or false')
        return names, {int(entry["number"]) for entry in primitives if entry["important"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). It must list `primitives`, each with a "
            "`number`, a `name` and `important`."
        ) from error


def _ground_truth(
    session: Session,
    blocks: list[int],
    job: _Job,
    mask_type: str,
    important: Collection[int] | None,
) -> tuple[int | None, dict[int, str], Collection[int]]:
    """The level of white if the masks are binary, the primitives' names, and the important ones."""
    folder = job.masks.folder
    if (
        mask_type != "binary"
        and folder.name == "components"
        and (folder.parent / MANIFEST).is_file()
    ):
        names, listed = _read_manifest(folder.parent / MANIFEST)
        return None, names, important or listed
    levels: set[int] = set().union(
        *track(session.map(_levels_in_block, blocks), "Checking masks", len(blocks))
    )
    if levels == {0}:
        raise InputError(f"Every mask in {folder} is empty. Check --masks.")
    mask_type = mask_type_of(levels, folder) if mask_type == "auto" else mask_type
    if mask_type == "binary":
        log.info("Reading %s as black-and-white masks: white is primitive 1", folder)
        return max(levels), {1: "marked region"}, important or {1}
    log.info("Reading %s as label maps of %s", folder, some_of(sorted(levels), 12))
    if not important and len(levels - {0}) > 1:
        raise InputError(
            f"The masks hold the primitives {some_of(sorted(levels), 12)}. "
            "Say which of them decide the class, for example --important 1,2."
        )
    require_known(important or (), levels)
    return None, {}, important or levels - {0}
