"""Measure how well `eclad repair --flagged` undoes a shortcut, beside other ways.

A *group* is the test images of one class, all with the cue or all without. Only the scoring and
the rival know where the cue is. For `planted`, DATA holds `train` and `test`, each with two class
folders, and the rival is P-ClArC. For `natural`, DATA is as for `benchmarks.natural`, and the rival
retrains the last layer with the true groups. The settings were chosen on the `settings` half.
"""

import argparse
import json
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

import eclad_rapids as eclad
from benchmarks.cued_data import CuedData
from benchmarks.natural_cases import NaturalCase, natural_cases

Case = CuedData | NaturalCase

_CUES = {
    "settings": ["sticker", "brightness", "tint", "noise"],
    "report": ["timestamp", "stamp", "ruler", "vignette", "haze"],
}
_WAYS = ["before", "repair", "rival", "no lean"]
_SUCCESS_WITHIN, _FAILURE_FROM = 0.10, 0.15  # below the model that was trained without the lean
_HERE: dict[str, Any] = {"device": "cpu", "workers": 0}


def _cases(args: argparse.Namespace) -> Iterator[tuple[int, Case]]:
    """Yield each seed's cases. A natural kind has another strength and other pictures for each."""
    for seed in args.seeds:
        if args.cues == "planted":
            kinds = args.kinds or _CUES[args.half]
            yield from ((seed, CuedData(args.data, k, seed, args.size, args.out)) for k in kinds)
            continue
        leaning = [c for c in natural_cases(args.data, args.out, args.half) if not c.is_control]
        for kind in args.kinds or dict.fromkeys(case.kind for case in leaning):
            yield seed, [case for case in leaning if case.kind == kind][seed]


def _checked(case: Case) -> tuple[Path, float]:
    """Check a model, unless an earlier call has. Return the store, and the CPU time of that."""
    store, timing = case.folder / "check.zarr", case.folder / "check.json"
    if not store.exists():
        model, images, start = case.model(), case.images(case.checked), time.process_time()
        eclad.check(model, images, out=store, **case.options, **_HERE)
        timing.write_text(json.dumps(time.process_time() - start))
    return store, json.loads(timing.read_text()) if timing.exists() else np.nan


def measure(seed: int, case: Case) -> dict[str, Any]:
    """Return the worst group's accuracy for each way, and what the repair and `compare` say."""
    if (saved := case.folder / "repair.json").exists():
        return json.loads(saved.read_text())
    (store, check_seconds), model = _checked(case), case.model()
    before = case.group_accuracies(model).min()
    row = {"kind": case.kind, "seed": seed, "before": before, "repair": before}
    row |= {"outcome": "not flagged", "rival": case.rival_worst_group()}
    row["no lean"] = case.group_accuracies(case.without_lean().model()).min()
    if eclad.read_audit(store).outcome == "shortcut":
        images = {"train": case.images("train"), "test": case.images(case.proved_on)}
        options = {"out": case.folder / "fixed.safetensors", "seed": seed, "overwrite": True}
        start = time.process_time()
        result = eclad.repair(store, flagged=True, model=model, **images, **options, **_HERE)
        row["seconds"] = time.process_time() - start
        model.load_state_dict(load_file(result.weights))
        compared = eclad.compare(store, result.check.run, out=case.folder / "compared")
        row |= {
            "repair": case.group_accuracies(model).min(),
            "cost": row["seconds"] / check_seconds,
        }
        row |= {"outcome": result.outcome, "method": result.method, "safer": compared.safer}
        row["verdict"] = result.verdict
    saved.write_text(json.dumps(row))
    return json.loads(saved.read_text())


def summary(results: pd.DataFrame) -> str:
    """Return the medians, and how often the outcome agrees with the true groups."""
    results = results.assign(behind=(results["no lean"] - results["repair"]).round(6))
    medians = results.groupby("kind", sort=False)[[*_WAYS, "behind"]].median()
    medians.loc["all"] = results[[*_WAYS, "behind"]].median()
    done = results[results["outcome"] != "not flagged"]
    lines = [f"The worst group's median accuracy:\n{medians.round(2).to_string()}"]
    if len(done):
        passes = done["outcome"] == "repaired"
        agrees = passes == (done["behind"] <= _SUCCESS_WITHIN)
        lines += [
            f"Outcomes: {done['outcome'].value_counts().to_dict()}",
            f"Methods: {done['method'].value_counts().to_dict()}",
            f"The outcome agrees with the true groups for {agrees.sum()} of {len(done)}",
            f"Called repaired, but far behind: {(passes & (done['behind'] > _FAILURE_FROM)).sum()}",
            f"`compare` calls the new model safer for {(done['safer'] == 'b').sum()}",
            f"Median cost, in checks: {done['cost'].median():.2f}",
        ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repairs", description=__doc__)
    parser.add_argument("cues", choices=["planted", "natural"])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--half", choices=list(_CUES), default="report")
    parser.add_argument("--kinds", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], choices=range(4))
    parser.add_argument("--size", type=int, default=96, help="for planted cues")
    parser.add_argument(
        "--out", type=Path, default=Path("stores/repairs"), help="keeps all results"
    )
    parser.add_argument("--processes", type=int, default=2, help="each with one thread")
    args, rows = parser.parse_args(), []
    context = get_context("spawn")
    with ProcessPoolExecutor(args.processes, context, torch.set_num_threads, (1,)) as pool:
        for row in pool.map(measure, *zip(*_cases(args), strict=True)):
            rows.append(row)
            print(row, flush=True)
    (results := pd.DataFrame(rows)).to_csv(args.out / f"{args.cues}.csv", index=False)
    print(f"\n{summary(results)}")


if __name__ == "__main__":
    main()
