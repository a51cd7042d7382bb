"""Measure how often `eclad check` catches and names a natural shortcut, or accuses a control.

DATA holds `pets` (with `images` and `trimaps`, by breed), `scenes` (`buildings`, `forest` and
`sea`) and `pedestrians` (`images` and `masks`). The verdict's rules were fixed on the kinds of the
`settings` half.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import eclad_rapids as eclad
from benchmarks.judging import judge_all, tally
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
    merits = {"is_right": "Caught with a right name first", "is_one": "Caught as one cause"}
    return tally(results.assign(is_one=results["shortcuts"] == 1), _RELIES_FROM, merits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.natural", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--half", choices=["settings", "report"], default="report")
    parser.add_argument("--out", type=Path, default=Path("stores/natural"), help="keeps the models")
    parser.add_argument("--processes", type=int, default=2, help="each with one thread")
    args = parser.parse_args()
    cases = natural_cases(args.data, args.out, args.half)
    results = judge_all(judge, cases, args.processes, args.out / f"{args.half}.csv")
    print(f"\n{summary(results)}")


if __name__ == "__main__":
    main()
