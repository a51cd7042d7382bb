"""Measure how often `eclad check` catches a planted shortcut, and how often it accuses a control.

Each FOLDER holds real images of any kind. For each kind of shortcut and each strength, a small
model is trained on crops of them. Each kind also has a control, in which it says nothing about the
class. The verdict's rules were fixed on the kinds of the `settings` half.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import eclad_rapids as eclad
from benchmarks.cues import FLAWS, HALVES
from benchmarks.judging import judge_all, tally
from benchmarks.planted import CLASSES, Trial
from eclad_rapids.api.results.run import reopen_run
from eclad_rapids.runs.things import unpacked
from eclad_rapids.sources.windows import resize_labels

_RELIES_FROM = 0.5  # the share of a class's answers that the cue alone changes
_CONTROL_STRENGTH = 0.7


def trials(args: argparse.Namespace) -> Iterator[Trial]:
    """Yield every model to train. The flaw and the class with the cue take turns."""
    flaws = list(FLAWS)
    for source in args.folders:
        for turn, (kind, cue) in enumerate(HALVES[args.half].items()):
            shared = {
                "source": source,
                "kind": kind,
                "cue": cue,
                "size": args.size,
                "out": args.out,
            }
            for step, strength in enumerate(args.strengths, start=turn):
                flaw, cued_class = flaws[step % 2], CLASSES[step // 2 % 2]
                yield Trial(strength=strength, flaw=flaw, cued_class=cued_class, **shared)
            yield Trial(strength=_CONTROL_STRENGTH, flaw=flaws[turn % 2], cued_class=None, **shared)


def _lies_on_cue(trial: Trial, run: eclad.Run, region: str) -> bool:
    """Say whether a concept or a thing touches the cue in most of the images that hold it."""
    if region.isdecimal():
        masks = run.masks()[:, int(region)].compute()
    else:
        (thing,) = (each for each in reopen_run(run).things if each.id == region)
        cells = unpacked(thing.outlines.at(np.arange(len(run.images))))
        masks = resize_labels(cells, (trial.size, trial.size))
    touches = []
    for name, mask in zip(run.images["name"], masks, strict=True):
        if mask.any():
            label, file = name.split("/")
            plain, cued = trial.versions("check", label, int(Path(file).stem))
            touches.append(label == trial.cued_class and (plain != cued)[mask].any())
    return bool(np.mean(touches) > 0.5)


def judge(trial: Trial) -> dict[str, Any]:
    """Train a model, check it on new images, and compare the verdict with the truth."""
    store = trial.folder / "check.zarr"
    options: dict[str, Any] = {"out": store, "overwrite": True, "workers": 0, "fail_on": "shortcut"}
    result = eclad.check(None, trial.images("check"), weights=trial.weights(), **options)
    eclad.write_report(result.run)
    first = result.checks[0]
    cause = "concept" if first["kind"] in ("artefact", "part", "mark") else first["kind"]
    is_right = result.outcome == "shortcut" and cause in trial.cue.causes
    if is_right and cause == "concept":
        is_right = _lies_on_cue(trial, result.run, first["id"])
    name = result.causes[0]["name"] if result.outcome == "shortcut" else ""
    # An aspect of the whole image is named by its kind. A thing needs a word for what it is.
    is_named = is_right and (not trial.cue.words or any(word in name for word in trial.cue.words))
    return {
        "model": trial.name,
        "kind": trial.kind,
        "is_control": trial.cued_class is None,
        "accuracy": result.run.accuracy,
        "reliance": trial.reliance(),
        "outcome": result.outcome,
        "cause": "" if result.outcome == "none-found" else cause,
        "name": name,
        "is_right": is_right,
        "is_named": is_named,
        "failed": result.failed,
    }


def summary(results: pd.DataFrame) -> str:
    """Return both rates, and the models for which the verdict is wrong."""
    merits = {"is_right": "Caught with the right cause", "is_named": "And with a right name"}
    return tally(results, _RELIES_FROM, merits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--strengths", nargs="+", type=float, default=[0.4, 0.7, 1.0])
    parser.add_argument("--size", type=int, default=80)
    parser.add_argument(
        "--out", type=Path, default=Path("stores/verdicts"), help="keeps the models"
    )
    parser.add_argument("--processes", type=int, default=2, help="each with one thread")
    args = parser.parse_args()
    results = judge_all(judge, trials(args), args.processes, args.out / f"{args.half}.csv")
    print(f"\n{summary(results)}")


if __name__ == "__main__":
    main()
