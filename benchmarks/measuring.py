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


def _warm_up(load: Workload) -> Workload:
    """A small run that takes the start-up: imports, and on a GPU the compiling of kernels."""
    logging.getLogger("eclad_rapids").setLevel(logging.ERROR)  # Random weights draw warnings.
    images = 512 if load.device == "cuda" else 16
    return replace(load, images=min(load.images, max(images, load.classes)))


def _timed_extract(load: Workload, options: dict[str, Any]) -> tuple[float, eclad.Run]:
    """The whole call of `extract`, from listing the files to the finished store."""
    model, data, out = load.network(), load.folder(), load.scratch / "run.zarr"
    shutil.rmtree(out, ignore_errors=True)
    options = {"size": load.size, "n_concepts": load.concepts, "device": load.device, **options}
    taken = seconds(lambda: eclad.extract(model, data, out=out, workers=0, **options), load.device)
    return taken, eclad.open_run(out)


def extraction(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    _timed_extract(_warm_up(load), options)
    taken, run = _timed_extract(load, options)
    attributes = run.attributes
    result = {
        "seconds": taken,
        "images_per_second": load.images / taken,
        **{f"seconds_in_{stage}": time for stage, time in attributes["seconds"].items()},
        "passes": len(attributes["clustering"]["labels_moved"]) + 1,
        "scoring": attributes["scoring"],
        "stored_gb": sum(p.stat().st_size for p in run.path.rglob("*") if p.is_file()) / 1e9,
        "peak_memory_gb": _peak_gigabytes(),
    }
    if load.device == "cuda":
        result["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result


def validation_and_extraction(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    def both(load: Workload) -> dict[str, Any]:
        (extracting, run), masks = _timed_extract(load, options), load.masks()
        here = {"device": load.device, "workers": 0}
        validating = seconds(
            lambda: eclad.validate(run, masks, important=[1, 2], **here), load.device
        )
        return {
            "distance_transform": eclad.open_run(run.path).attributes["validation"][
                "distance_transform"
            ],
            "seconds_extracting": extracting,
            "seconds_validating": validating,
            "validating_over_extracting": validating / extracting,
        }

    both(_warm_up(load))
    return both(load)
