"""Measure how often `eclad check` catches and names a natural shortcut, or accuses a control.

DATA holds `pets` (with `images` and `trimaps`, by breed), `scenes` (`buildings`, `forest` and
`sea`) and `pedestrians` (`images` and `masks`). The verdict's rules were fixed on the kinds of the
`settings` half.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import eclad_rapids as eclad
from benchmarks.natural_cases import NaturalCase, natural_cases
from benchmarks.natural_cues import CUES

_RELIES_FROM = 0.3  # the share of a class's answers that the cue alone changes


def judge(case: NaturalCase) -> dict[str, Any]:
    """Train a model, check it on new images, and compare its first cause with the truth."""
    options = case.options | {"out": case.folder / "check.zarr", "overwrite": True, "workers": 0}
    result = eclad.check(case.model(), case.images("check"), fail_on="shortcut", **options)
    eclad.write_report(result.run)
    name = result.causes[0]["name"] if result.causes and result.outcome != "none-found" else ""
    is_named = case.kind is not None and any(word in name for word in CUES[case.kind].words)
    return {
        "model": case.name,
        "is_control": case.is_control,
        "accuracy": result.run.accuracy,
        "reliance": case.reliance(),
        "outcome": result.outcome,
        "name": name,
        "is_right": result.outcome == "shortcut" and is_named,
        "shortcuts": sum(cause["outcome"] == "shortcut" for cause in result.causes),
        "failed": result.failed,
    }


def summary(results: pd.DataFrame) -> str:
    """Return both rates, and the models for which the verdict is wrong."""
    controls, cued = results[results["is_control"]], results[~results["is_control"]]
    reliant = cued[cued["reliance"] >= _RELIES_FROM]
    groups = {
        "Rely on their cue": reliant,
        "Have a cue, and rely on it less": cued.drop(reliant.index),
        "Controls": controls,
    }
    lines = [
        f"{title}: {len(group)} models, {group['outcome'].value_counts().to_dict()}, "
        f"of which {group['failed'].sum()} fail the gate"
        for title, group in groups.items()
    ]
    lines.append(f"Caught with a right name first: {reliant['is_right'].sum()} of {len(reliant)}")
    lines.append(f"Caught as one cause: {(reliant['shortcuts'] == 1).sum()}")
    wrong = pd.concat([reliant[~reliant["is_right"]], controls[controls["outcome"] == "shortcut"]])
    if len(wrong):
        shown = wrong[["model", "accuracy", "reliance", "outcome", "name"]]
        lines += ["", "Misses and false alarms:", shown.round(2).to_string(index=False)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.natural", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--half", choices=["settings", "report"], default="report")
    parser.add_argument("--out", type=Path, default=Path("stores/natural"), help="keeps the models")
    parser.add_argument("--processes", type=int, default=2, help="each with one thread")
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(
        args.processes, get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        for row in pool.map(judge, natural_cases(args.data, args.out, args.half)):
            rows.append(row)
            facts = f"reliance {row['reliance']:.2f}, {row['outcome']} {row['name']}"
            print(f"{row['model']}: {facts}", flush=True)
    results = pd.DataFrame(rows)
    results.to_csv(args.out / f"{args.half}.csv", index=False)
    print(f"\n{summary(results)}")


if __name__ == "__main__":
    main()
