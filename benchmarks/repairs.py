"""Measure how well `eclad repair --flagged` undoes a planted shortcut, beside other ways.

SOURCE holds the folders `train` and `test`, each with two class folders. A cue is planted in 90%
of the first class, and a model is trained, checked and repaired. A *group* is the test images of
one class, all with the cue or all without. Only the scoring and P-ClArC know where the cue is.
If the check does not flag the most important concept of a model with a local cue, that is removed
as well, as it would be after a review.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import eclad_rapids as eclad
from benchmarks.cued_data import CLEAN, CuedData
from benchmarks.p_clarc import projected
from eclad_rapids.backend.device import Device
from eclad_rapids.methods.original_inputs import inputs_of_run
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.repairs.fine_tuning import fine_tune, schedule_for
from eclad_rapids.repairs.masked_images import with_stored_masks
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.preprocessing import normalise

_CUES = ["timestamp", "stamp", "ruler", "vignette", "haze"]
_LOCAL = ("tag", "watermark", "sticker", "border", "timestamp", "stamp", "ruler")
_WAYS = [
    "before",
    "repair",
    "flagged alone",
    "last layer",
    "further training",
    "P-ClArC",
    "clean model",
]
_HERE: dict[str, Any] = {"device": "cpu", "workers": 0}


def _checked(data: CuedData, name: str, **options: Any) -> eclad.Audit:
    out = data.folder / f"{name}.zarr"
    return eclad.check(
        None, data.images("train"), weights=data.weights(), out=out, **options, **_HERE
    )


def _repaired(data: CuedData, run: eclad.Run, name: str, **options: Any) -> eclad.Repair:
    out, test = data.folder / f"{name}.safetensors", data.images("test")
    return eclad.repair(run, out=out, test=test, overwrite=True, **options, **_HERE)


def _changes_between_seeds(data: CuedData, first: eclad.Audit, **options: Any) -> int:
    second = _checked(data, f"{first.run.path.stem}-seed-1", seed=1, **options)
    return len(eclad.compare(first.run, second.run, out=data.folder / "seeds").changes)


def _trained_further(run: eclad.Run) -> torch.nn.Module:
    """Fine-tune as a repair does, but on the images as they are."""
    stored, options = StoredRun.open(run.path), RepairOptions(run, out="")
    everything = np.arange(stored.plan.n_images)
    inputs = inputs_of_run(stored, options, everything)
    images = with_stored_masks(stored, [], inputs.images, everything)
    with closing(Device()) as device:
        schedule = schedule_for(options, len(images))
        fine_tune(inputs.module, stored, images, [], schedule, device)
    return inputs.module


def _best_projection(data: CuedData, model: torch.nn.Module) -> float:
    """Return P-ClArC's worst group, given the true cue and the best layer for the test."""
    pixels, classes = data.pairs("train")
    plain, cued = (
        normalise(preprocessing_of(model), x) for x in pixels[classes == 0][:48].unbind(1)
    )
    layers = (f"layer{stage}" for stage in range(1, 5))
    return max(data.group_accuracies(projected(model, n, cued, plain)).min() for n in layers)


def _worst_group(data: CuedData, weights: Path) -> float:
    return data.group_accuracies(eclad.load_model(None, weights)).min()


def _reviewers_choice(data: CuedData, check: eclad.Audit) -> list[int]:
    """Return the most important concept of a model with a local cue, unless it is flagged."""
    top = int(check.concepts.index[0])
    flagged = [each["concept"] for each in check.checks if each["outcome"] == "shortcut"]
    return [top] if data.cue in _LOCAL and top not in flagged else []


def cued_row(data: CuedData) -> dict[str, Any]:
    """Return the worst group's accuracy for each way, and what the repair and `compare` say."""
    check = _checked(data, "check")
    clean = CuedData(data.source, CLEAN, data.seed, data.size, data.out)
    row: dict[str, Any] = {
        "cue": data.cue,
        "seed": data.seed,
        "before": _worst_group(data, data.weights()),
        "further training": data.group_accuracies(_trained_further(check.run)).min(),
        "P-ClArC": _best_projection(data, eclad.load_model(None, data.weights())),
        "clean model": _worst_group(data, clean.weights()),
        "seed changes": _changes_between_seeds(data, check),
    }
    named, is_flagged = _reviewers_choice(data, check), check.outcome == "shortcut"
    if not (named or is_flagged):
        return row | dict.fromkeys(["repair", "flagged alone", "last layer"], row["before"])
    for way, last_layer in (("last layer", True), ("repair", False)):
        options = {"flagged": is_flagged, "remove": named, "last_layer": last_layer}
        start = time.process_time()
        result = _repaired(data, check.run, way.replace(" ", "-"), **options)
        row[f"{way} cost"] = (time.process_time() - start) / clean.training_seconds()
        row |= {way: _worst_group(data, result.weights), f"{way} outcome": result.outcome}
    row["flagged alone"] = row["before" if named else "repair"]
    if named and is_flagged:
        alone = _repaired(data, check.run, "flagged", flagged=True)
        row["flagged alone"] = _worst_group(data, alone.weights)
    compared = eclad.compare(check.run, result.check.run, out=data.folder / "compared")
    lost = set(compared.concepts.loc[compared.concepts["status"] == "lost", "concept_a"])
    concepts = {each for each in result.removed if isinstance(each, int)}
    return row | {
        "removed": ",".join(map(str, result.removed)),
        "names the loss": concepts <= lost if concepts else None,
        "comparison": compared.outcome,
    }


def clean_row(data: CuedData) -> dict[str, Any]:
    """Remove the least important unconfirmed concept from a model that has seen no cue."""
    check = _checked(data, "eclad", method="eclad", descriptors="recompute")
    concepts = check.run.concepts
    concept = concepts.loc[concepts["outcome"] != "confirmed", "importance"].abs().idxmin()
    result = _repaired(data, check.run, "unused", remove=concept)
    before, after = (
        data.group_accuracies(eclad.load_model(None, each)).mean()
        for each in (data.weights(), result.weights)
    )
    return {
        "seed": data.seed,
        "importance": concepts.at[concept, "importance"],
        "area": concepts.at[concept, "area"],
        "before": before,
        "after": after,
        "outcome": result.outcome,
        "seed changes": _changes_between_seeds(
            data, check, method="eclad", descriptors="recompute"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repairs", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--cues", nargs="+", default=_CUES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--out", type=Path, default=Path("stores/repairs"), help="keeps the models")
    parser.add_argument("--processes", type=int, default=2, help="each with one thread")
    args = parser.parse_args()
    tables = []
    with ProcessPoolExecutor(
        args.processes, get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        for measure, cues in ((clean_row, [CLEAN]), (cued_row, args.cues)):
            trials = [
                CuedData(args.source, c, s, args.size, args.out) for c in cues for s in args.seeds
            ]
            rows = []
            for row in pool.map(measure, trials):
                rows.append(row)
                print(row, flush=True)
            tables.append(pd.DataFrame(rows))
    clean, cued = tables
    cued.to_csv(args.out / "repairs.csv", index=False)
    medians = cued.groupby("cue", sort=False)[_WAYS].median()
    medians.loc["all"] = cued[_WAYS].median()
    print(f"\nRemoving an unused concept:\n{clean.round(3).to_string(index=False)}")
    print(f"\nEach model:\n{cued.round(2).to_string(index=False)}")
    print(f"\nThe worst group's median accuracy:\n{medians.round(2).to_string()}")


if __name__ == "__main__":
    main()
