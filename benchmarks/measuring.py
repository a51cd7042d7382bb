"""Timing one extraction, in a process of its own so that its peak memory is its own."""

import logging
import multiprocessing
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import eclad_rapids as eclad
from benchmarks.references import seconds
from benchmarks.workload import Workload


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _peak_gigabytes() -> float:
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024 / 1e9


def extraction(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """The whole call of `extract`, from listing the files to the finished store.

    A small run before it takes the start-up: imports, and on a GPU the compiling of kernels.
    """
    logging.getLogger("eclad_rapids").setLevel(logging.ERROR)  # Random weights draw warnings.
    model, out = load.network(), load.scratch / "run.zarr"
    options = {"size": load.size, "n_concepts": load.concepts, "workers": 0, **options}

    def once(load: Workload) -> dict[str, Any]:
        data = load.folder()
        taken = seconds(
            lambda: eclad.extract(model, data, out=out, device=load.device, **options), load.device
        )
        attributes = eclad.open_run(out).attributes
        stored = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        shutil.rmtree(out)
        return {
            "seconds": taken,
            "images_per_second": load.images / taken,
            **{f"seconds_in_{stage}": time for stage, time in attributes["seconds"].items()},
            "passes": len(attributes["clustering"]["labels_moved"]) + 1,
            "scoring": attributes["scoring"],
            "stored_gb": stored / 1e9,
        }

    warm_up = 512 if load.device == "cuda" else 16
    once(replace(load, images=min(load.images, max(warm_up, load.classes))))
    result = once(load) | {"peak_memory_gb": _peak_gigabytes()}
    if load.device == "cuda":
        result["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result
