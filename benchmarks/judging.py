"""Judging many trained models in several processes, and counting the right verdicts."""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch


def judge_all(judge: Callable, cases: Iterable[Any], processes: int, table: Path) -> pd.DataFrame:
    """Print each case's row as it comes, and save them all."""
    rows = []
    with ProcessPoolExecutor(processes, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for row in pool.map(judge, cases):
            rows.append(row)
            facts = f"reliance {row['reliance']:.2f}, {row['outcome']} {row['name']}"
            print(f"{row['model']}: {facts}", flush=True)
    (results := pd.DataFrame(rows)).to_csv(table, index=False)
    return results


def tally(results: pd.DataFrame, relies_from: float, merits: dict[str, str]) -> str:
    """Count the outcomes, and the reliant models with each boolean column of `merits`."""
    controls, cued = results[results["is_control"]], results[~results["is_control"]]
    reliant = cued[cued["reliance"] >= relies_from]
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
    lines += [f"{title}: {reliant[name].sum()} of {len(reliant)}" for name, title in merits.items()]
    misses = reliant[~reliant[list(merits)].all(axis=1)]
    if len(wrong := pd.concat([misses, controls[controls["outcome"] == "shortcut"]])):
        shown = wrong[["model", "accuracy", "reliance", "outcome", "name", *merits]]
        lines += ["", "Misses and false alarms:", shown.round(2).to_string(index=False)]
    return "\n".join(lines)
